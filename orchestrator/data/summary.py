"""The record of what a sweep read from a data source."""

from msgspec import Struct


class DataSummary(Struct, frozen=True):
    """One model's reading of one source. It is stored in results.json, so the field names are fixed.

    Attributes:
        model: The model's name.
        setting: "model.calib_data" or "model.eval_data".
        path: The value of that setting.
        sample_count: The number of samples in the source.
        evaluated_count: The number of samples that are evaluated. None if the source only calibrates.
        text_columns: The columns of a table that hold the text, in the tokenizer's order.
        label_source: Where the labels are, such as "column 'sentiment'". None if no labels were read.
        class_count: The number of distinct labels among the evaluated samples, if the labels are classes.
        skipped_lines: The 1-based numbers of the first title, comment and total lines of a table.
        box_count: The number of ground-truth boxes that were matched to the evaluated images.
        mask_count: The number of masks that were matched to them.
        annotated_count: The number of evaluated images that have a box or a mask.
    """

    model: str
    setting: str
    path: str
    sample_count: int
    evaluated_count: int | None = None
    text_columns: list[str] = []
    label_source: str | None = None
    class_count: int | None = None
    skipped_lines: list[int] = []
    box_count: int | None = None
    mask_count: int | None = None
    annotated_count: int | None = None

    def describe(self) -> str:
        """Return one line of plain text."""
        parts = [_format_count(self.sample_count, "sample", "samples")]
        if self.evaluated_count not in (None, self.sample_count):
            parts.append(f"{self.evaluated_count:,} evaluated")
        if self.text_columns:
            parts.append(f"text from {' and '.join(self.text_columns)}")
        if self.label_source is not None:
            parts.append(f"labels from {self.label_source}")
        elif self.evaluated_count is not None:
            parts.append("no labels")
        if self.class_count is not None:
            parts.append(_format_count(self.class_count, "class", "classes"))
        if self.box_count is not None:
            images = (
                f" in {_format_count(self.annotated_count, 'image', 'images')}"
                if self.annotated_count
                else ""
            )
            parts.append(_format_count(self.box_count, "box", "boxes") + images)
        if self.mask_count is not None:
            parts.append(_format_count(self.mask_count, "mask", "masks"))
        if self.skipped_lines:
            noun = "line" if len(self.skipped_lines) == 1 else "lines"
            parts.append(f"skipped {noun} {' '.join(map(str, self.skipped_lines))}")
        return f"{self.model}: {self.setting}={self.path}: {', '.join(parts)}"


def _format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"

"""Matching annotations to images by file name, and by directory where file names repeat."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from orchestrator.errors import DataError

_Directory: TypeAlias = tuple[str, ...]  # case-folded path components


class _ParsedPath(NamedTuple):
    text: str
    directory: _Directory
    file_name: str
    stem: str


def match_annotations(image_names: Sequence[str], annotation_names: Sequence[str]) -> list[int | None]:
    """Return for each image the index of its annotation in `annotation_names`, or None if it has none.

    Raise DataError if the names admit more than one assignment.
    """
    images = [_parse_path(name) for name in image_names]
    matcher = _AnnotationMatcher(images, [_parse_path(name) for name in annotation_names])
    indices = [matcher.find_annotation(image) for image in images]
    image_by_index: dict[int, _ParsedPath] = {}
    for image, index in zip(images, indices, strict=True):
        if (
            index is not None
            and (other := image_by_index.setdefault(index, image)).directory != image.directory
        ):
            raise DataError(
                f"model.annotations: {annotation_names[index]} could belong to {other.text} or to "
                f"{image.text}. Give the annotations the same subdirectories as the images."
            )
    return indices


def _parse_path(text: str) -> _ParsedPath:
    path = posixpath.normpath(unicodedata.normalize("NFC", text).replace("\\", "/"))  # macOS stores NFD
    directory, _, file_name = path.rpartition("/")
    components = tuple(part for part in directory.casefold().split("/") if part not in ("", ".."))
    return _ParsedPath(text, components, file_name, file_name.rsplit(".", 1)[0])


def _has_repeated_stems(paths: Iterable[_ParsedPath]) -> bool:
    """Return whether a stem occurs in two directories."""
    directory_by_stem: dict[str, _Directory] = {}
    return any(directory_by_stem.setdefault(path.stem, path.directory) != path.directory for path in paths)


class _AnnotationMatcher:
    """Pairs directories by their key: the components that occur among both the images and the annotations.

    So `/data/cam1/images` pairs with `cam1/labels`, whatever the names of the two trees are.
    """

    def __init__(self, images: list[_ParsedPath], annotations: list[_ParsedPath]) -> None:
        stems = {image.stem for image in images}
        # `a.jpg.txt` and `A.txt` belong to `a.jpg`, unless another image has that exact stem.
        aliases = {name.casefold(): image.stem for image in images for name in (image.file_name, image.stem)}
        self._annotations = [
            path if path.stem in stems else path._replace(stem=aliases.get(path.stem.casefold(), path.stem))
            for path in annotations
        ]
        self._are_stems_unique = not (_has_repeated_stems(images) or _has_repeated_stems(self._annotations))

        image_directories = {image.directory for image in images}
        directories = {path.directory for path in annotations}
        shared_components = set[str]().union(*image_directories) & set[str]().union(*directories)
        nested_directories = [set(directory) for directory in directories if directory] or [set()]
        self._constant_components = set.intersection(*nested_directories)
        keys = {
            directory: tuple(part for part in directory if part in shared_components)
            for directory in directories | image_directories
        }
        annotation_keys = {keys[directory] for directory in directories}
        self._key_by_image_directory = {
            directory: _find_longest_suffix(keys[directory], annotation_keys)
            for directory in image_directories
        }
        paired_keys = set(self._key_by_image_directory.values())
        self._indices: dict[tuple[_Directory | None, str], list[int]] = defaultdict(list)
        self._index_by_stem: dict[str, int] = {}
        self._unpaired_index_by_stem: dict[str, int] = {}
        for index, path in enumerate(self._annotations):
            self._indices[keys[path.directory], path.stem].append(index)
            self._index_by_stem[path.stem] = index
            if keys[path.directory] not in paired_keys:
                self._unpaired_index_by_stem[path.stem] = index

    def find_annotation(self, image: _ParsedPath) -> int | None:
        key = self._key_by_image_directory[image.directory]
        indices = self._indices.get((key, image.stem), [])
        if len(indices) > 1:
            indices = self._select_by_file_name(image, indices)
        if indices:
            index, allowed_components = indices[0], {*image.directory, *self._constant_components}
            if self._are_stems_unique or allowed_components.issuperset(self._annotations[index].directory):
                return index
        elif self._are_stems_unique and image.stem in self._index_by_stem:
            index = self._index_by_stem[image.stem]
            if set(image.directory).issuperset(self._annotations[index].directory):
                return index
        elif key is None and image.stem in self._unpaired_index_by_stem:
            index = self._unpaired_index_by_stem[image.stem]
        else:
            return None
        raise DataError(
            f"model.annotations: {self._annotations[index].text} is named like the image {image.text}, but "
            "is in a directory of another name, so it may belong to another image. Give the annotations "
            "the same subdirectories as the images. An image without objects takes an empty YOLO file."
        )

    def _select_by_file_name(self, image: _ParsedPath, indices: list[int]) -> list[int]:
        """Return the one of `indices` that differs from the others by having the suffix of `image`."""
        paths = [self._annotations[index] for index in indices]
        selected = [
            index
            for index, path in zip(indices, paths, strict=True)
            if image.file_name in (path.file_name, path.file_name.rsplit(".", 1)[0])
        ]
        if len(selected) != 1 or len({path.directory for path in paths}) > 1:
            raise DataError(
                f"model.annotations: {len(paths)} annotations could each belong to {image.text}, such as "
                f"{paths[0].text} and {paths[1].text}. Keep only those of the evaluation images there, or "
                "give the annotations the same subdirectories as the images."
            )
        return selected


def _find_longest_suffix(key: _Directory, candidates: set[_Directory]) -> _Directory | None:
    return next((key[start:] for start in range(len(key) + 1) if key[start:] in candidates), None)

# The root config. Every setting and its default is listed by --help, and explained in docs/configuration.md.
defaults:
  - model: digits
  - _self_

# @package _global_
recipe: export

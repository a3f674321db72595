# @package _global_
recipe: prepare

# @package _global_
recipe: compare

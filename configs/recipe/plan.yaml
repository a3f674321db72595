# @package _global_
recipe: plan

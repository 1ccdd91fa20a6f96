# @package _global_
recipe: fast

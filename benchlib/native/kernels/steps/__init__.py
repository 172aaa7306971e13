"""The steps of a program. Each module is compiled by itself, so editing one compiles no other.

A module has one function `run`. It takes a `Call` and then its arguments, as floats that `native.program`
gives by name. It returns an outcome and the canvas that holds the image afterwards.
"""

"""The distributions of `y` about the mean that a model gives.

`public` has the classes that users build. Inside a fit, every likelihood is a `Family` from
`families`, which has the simplest ones too. `correlated`, `backgrounds` and `custom` add one each,
and `joint` combines those of named data sets. `counts` has the Poisson formulas that several share.
"""

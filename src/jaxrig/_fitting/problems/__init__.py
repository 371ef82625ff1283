"""What is to be minimised, with its derivatives, as pytrees that the solver takes."""

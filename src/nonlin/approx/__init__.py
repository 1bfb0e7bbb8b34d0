"""Elementary functions, built from correctly rounded operations so that every device agrees."""

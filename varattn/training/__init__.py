"""`partition` deals examples to ranks and passes; `balance` has a trainer do so."""

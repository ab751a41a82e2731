"""`pretrain`: differential and plain models of equal size, trained from random weights and compared."""

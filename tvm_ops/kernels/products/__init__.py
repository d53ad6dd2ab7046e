"""Products of batches of computed matrices, alone and as attention."""

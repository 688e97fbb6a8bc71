"""All that is about tables: reading, training, sweeping and predicting."""

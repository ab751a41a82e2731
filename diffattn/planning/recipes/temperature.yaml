# A control for plain models: one learned softmax scale per head.
trains: temperature

"""Steps for fields as they come: a part of them, their gaps, their seasonal cycle and their trend."""

"""Winners put to work: stored, called from Python, or exported as CUDA C++."""

"""The kernels' cases, their float64 references, and the timer. `specforce.bench` exports the cases."""

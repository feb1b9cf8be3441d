"""Taking over other people's pipelines. `specforce.accelerate` is the public name."""

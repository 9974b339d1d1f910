"""Layer fusion: a graph is planned once, and its plan is executed many times.

Two front ends make graphs: `modules` from the layers of a container or block, and `tracing` from
the operations that any `forward` calls. `planner` groups a graph's nodes by `patterns` into a plan
of steps, which `executor` runs for as long as the plan's `guard` holds.
"""

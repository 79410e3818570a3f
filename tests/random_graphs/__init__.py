"""Random graphs of several nodes, run by Tenstow and compared with ONNX Runtime. CONTRIBUTING.md has the commands.

| Module | Job |
|---|---|
| `values` | A tensor, with its array in each of five sets of inputs |
| `oracle` | What ONNX Runtime gives for one node, and how far a result may be from that |
| `graph` | Grows a graph node by node, and drops a node that is invalid or ill-conditioned |
| `recipes` | What it grows: single operators, and the patterns that passes look for, with near misses |
| `case` | Runs one graph in every way, and finds the first tensor that is wrong |
| `__main__` | Runs a range of seeds in child processes |
"""

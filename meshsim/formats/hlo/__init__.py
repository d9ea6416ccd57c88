"""Reading the text of a program that XLA has compiled.

`text` parses it, and `graph` inlines its calls and fusions into values that flow. `cpu_rewrites`
takes back what only the CPU's compiler does. `kernels` and `collectives` say what each value costs,
and `reader` writes them down in order.
"""

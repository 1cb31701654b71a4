"""fastproto demo"""

import time

import typer

from fastproto.cli.common import preferred_device


def demo() -> None:
    """Show accuracy by shot on the handwritten digits that scikit-learn ships."""
    from sklearn.datasets import load_digits

    from fastproto import evaluate

    pixels, digits = load_digits(return_X_y=True)
    typer.echo(f"{len(pixels):,} handwritten digits, with their 8 x 8 pixels as the features\n")
    start = time.perf_counter()
    result = evaluate(pixels, digits, device=preferred_device())
    elapsed = time.perf_counter() - start
    typer.echo(f"{result}\n\nfastproto.evaluate(pixels, digits) took {elapsed * 1e3:,.0f} ms.")

"""fastproto demo"""

import time

import typer


def demo() -> None:
    """Show accuracy by shot, then compare methods, on scikit-learn's handwritten digits."""
    from sklearn.datasets import load_digits

    from fastproto import compare, evaluate
    from fastproto.utils.distributed import choose_device

    pixels, digits = load_digits(return_X_y=True)
    typer.echo(f"{len(pixels):,} handwritten digits, with their 8 x 8 pixels as the features\n")
    start = time.perf_counter()
    result = evaluate(pixels, digits, interval="fresh", device=choose_device(None))
    elapsed = time.perf_counter() - start
    typer.echo(f"{result}\n\nfastproto.evaluate took {elapsed * 1e3:,.0f} ms.")

    typer.echo("\nWhich method suits these features? Transforms are fitted on the digits 0 to 4.\n")
    novel = digits >= 5
    table = compare(
        pixels[novel],
        digits[novel],
        base=(pixels[~novel], digits[~novel]),
        methods=["none", "l2", "center+l2", "pca(dim=20)", "lda+l2", "episode-lda", "l2+ridge"],
        shots=[1, 5, 10],
        episodes=2000,
        device=choose_device(None),
    )
    typer.echo(table)

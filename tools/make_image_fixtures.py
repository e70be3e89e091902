#!/usr/bin/env python3
"""Write tests/fixtures/images: images in many formats, with the pixels that Pillow reads from them and resizes them to.

Needs: numpy, pillow.
"""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

IMAGES = Path(__file__).parent.parent / "tests" / "fixtures" / "images"
ORIENTATION = 0x0112


def drawing(width: int, height: int, seed: int) -> Image.Image:
    """Gradients under a few shapes with sharp edges."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width]
    image = Image.fromarray(np.stack([255 * columns // width, 255 * rows // height, 255 - 255 * rows // height], axis=-1).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in [draw.ellipse, draw.rectangle] * 3:
        left, top = int(rng.integers(width - 6)), int(rng.integers(height - 6))
        shape((left, top, left + width // 3, top + height // 4), fill=tuple(rng.choice([0, 90, 255], 3).tolist()))
    return image


def as_seen(path: Path) -> Image.Image:
    """Upright, in 8 bits, and on white."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def write_formats(folder: Path) -> None:
    image = drawing(24, 17, 3)
    transparent = image.copy()
    transparent.putalpha(Image.linear_gradient("L").resize(image.size))
    sideways = Image.Exif()
    sideways[ORIENTATION] = 6
    folder.mkdir(exist_ok=True)
    transparent.save(folder / "alpha.png")
    image.quantize(16).save(folder / "palette.png", transparency=3)
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(folder / "grey16.png")
    image.save(folder / "progressive.jpg", progressive=True, subsampling=0)
    image.convert("L").save(folder / "grey.jpg")
    image.convert("CMYK").save(folder / "cmyk.jpg")
    image.save(folder / "sideways.jpg", exif=sideways, subsampling=0)
    image.save(folder / "lossy.webp")
    transparent.save(folder / "alpha.webp", lossless=True, exif=sideways)
    image.save(folder / "animated.gif", save_all=True, append_images=[image.rotate(180)])
    image.save(folder / "plain.bmp")
    image.save(folder / "lzw.tiff", compression="tiff_lzw")
    image.convert("CMYK").save(folder / "cmyk.tiff")
    image.convert("1").save(folder / "fax.tiff", compression="group4")
    for path in sorted(folder.glob("*.*")):
        if not path.stem.endswith("-seen"):
            as_seen(path).save(folder / f"{path.name}-seen.png")
    pages = io.BytesIO()
    image.save(pages, "TIFF", save_all=True, append_images=[image])
    (IMAGES / "pages.tiff").write_bytes(pages.getvalue())


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    wide = drawing(67, 45, 1)
    wide.save(IMAGES / "wide.png")
    drawing(38, 91, 2).save(IMAGES / "tall.png")
    for name in ("bilinear", "bicubic", "lanczos"):
        wide.resize((101, 23), Image.Resampling[name.upper()]).save(IMAGES / f"wide-{name}.png")
    word = Image.new("L", (413, 157), "white")
    ImageDraw.Draw(word).text((30, 30), "Windmill", font=ImageFont.load_default(84))
    word.save(IMAGES / "word.png")
    write_formats(IMAGES / "formats")


if __name__ == "__main__":
    main()

//! Compares decoding and resizing with Pillow's. `tools/make_image_fixtures.py` wrote the files.

use std::{fs, path::PathBuf};

use tokenmill_image::{Filter, Image, Pixels, Size, data_url, image_from_base64, image_from_url};

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images").join(name)
}

fn decode(name: &str) -> Pixels {
    Pixels::decode(&Image::from_file(fixture(name)).unwrap()).unwrap()
}

fn largest_gap(found: &Pixels, expected: &Pixels) -> u8 {
    let Size { width, height } = expected.size();
    assert_eq!(found.size(), expected.size());
    let pixels = (0..width * height).map(|index| [found, expected].map(|it| it.row(index / width)[index % width]));
    pixels.flat_map(|[a, b]| [0, 1, 2].map(|channel| a[channel].abs_diff(b[channel]))).max().unwrap()
}

fn formats() -> Vec<String> {
    let names = fixture("formats").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = Vec::from_iter(names.filter(|name| !name.ends_with("-seen.png")).map(|name| format!("formats/{name}")));
    assert_eq!(names.len(), 14);
    names
}

fn refusal(bytes: impl Into<Vec<u8>>) -> String {
    Image::from_bytes(bytes).and_then(|image| Pixels::decode(&image)).err().unwrap().to_string()
}

#[test]
fn every_format_is_seen_as_pillow_sees_it() {
    for name in formats() {
        // Decoders of lossy formats may round in their own ways.
        let tolerance = if name.ends_with(".jpg") || name.contains("lossy") { 4 } else { 1 };
        let gap = largest_gap(&decode(&name), &decode(&format!("{name}-seen.png")));
        assert!(gap <= tolerance, "{name}: {gap}");
    }
}

#[test]
fn resizing_gives_pillows_pixels() {
    for (filter, name) in [(Filter::Bilinear, "bilinear"), (Filter::Bicubic, "bicubic"), (Filter::Lanczos, "lanczos")] {
        let resized = decode("wide.png").resize(Size { width: 101, height: 23 }, filter).unwrap();
        assert!(largest_gap(&resized, &decode(&format!("wide-{name}.png"))) <= 1, "{name}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_or_has_all_its_pixels() {
    for name in formats() {
        let bytes = fs::read(fixture(&name)).unwrap();
        let whole = decode(&name);
        for len in (0..bytes.len()).step_by(13) {
            if let Ok(pixels) = Image::from_bytes(&bytes[..len]).and_then(|image| Pixels::decode(&image)) {
                // A WebP file has its EXIF data last, so it may have lost only that.
                let is_unturned = name.ends_with("alpha.webp") && pixels.size() != whole.size();
                assert!(is_unturned || largest_gap(&pixels, &whole) == 0, "{name} at {len}");
            }
        }
    }
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    assert!(refusal(*b"\0\0\0\x18ftypheic\0\0\0\0").contains("HEIC"));
    assert!(refusal(*b"%PDF-1.7\n").contains("pdftoppm"));
    assert!(refusal(*b"Dear miller").contains("no PNG"));
    assert!(refusal(fs::read(fixture("pages.tiff")).unwrap()).contains("several pages"));
    assert!(refusal(vec![0; (64 << 20) + 1]).contains("64 MiB"));

    let mut huge = fs::read(fixture("formats/plain.bmp")).unwrap();
    huge[18..26].copy_from_slice([20_000u32.to_le_bytes(); 2].as_flattened());
    assert!(Image::from_bytes(huge).unwrap_err().to_string().contains("20000 × 20000 pixels"));
}

#[test]
fn only_data_urls_are_read() {
    let image = Image::from_file(fixture("wide.png")).unwrap();
    let url = data_url(&image);
    assert_eq!(image_from_url(&url).unwrap(), image);
    let digits = url.strip_prefix("data:image/png;base64,").unwrap().trim_end_matches('=');
    assert_eq!(image_from_base64(&format!("{}\r\n{}\n", &digits[..76], &digits[76..])).unwrap(), image);
    for url in ["https://example.com/a.png", "file:///a.png", fixture("wide.png").to_str().unwrap()] {
        assert!(image_from_url(url).unwrap_err().to_string().contains("never fetched"));
    }
}

//! Tells the format of a file, and refuses those that a decoder would read only in part without saying so.

use image::ImageFormat;
use tokenmill_core::{Result, ensure, error};

const FORMATS: [(ImageFormat, &str); 6] = [
    (ImageFormat::Png, "PNG"),
    (ImageFormat::Jpeg, "JPEG"),
    (ImageFormat::WebP, "WebP"),
    (ImageFormat::Gif, "GIF"),
    (ImageFormat::Bmp, "BMP"),
    (ImageFormat::Tiff, "TIFF"),
];

pub(crate) fn name_of(format: ImageFormat) -> Option<&'static str> {
    FORMATS.iter().find(|(own, _)| *own == format).map(|&(_, name)| name)
}

pub(crate) fn recognize(bytes: &[u8]) -> Result<ImageFormat> {
    if let Some(format) = image::guess_format(bytes).ok().filter(|&format| name_of(format).is_some()) {
        return Ok(format);
    }
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]);
    let problem = match bytes.get(4..12) {
        _ if bytes.is_empty() => "the image is empty; save it again",
        Some(b"ftypheic" | b"ftypheix" | b"ftyphevc" | b"ftypmif1" | b"ftypmsf1") => {
            "HEIC images are not supported; convert this one to JPEG, as with `heif-convert photo.heic photo.jpg`"
        }
        Some(b"ftypavif" | b"ftypavis") => {
            "AVIF images are not supported; convert this one to PNG, as with `avifdec image.avif image.png`"
        }
        _ if bytes.starts_with(b"II+\0") || bytes.starts_with(b"MM\0+") => return Ok(ImageFormat::Tiff),
        _ if start.contains("%PDF-") => {
            "a PDF is not an image; make one of each page, as with `pdftoppm -png -r 150 document.pdf page`"
        }
        _ if start.contains("<svg") => {
            "SVG drawings are not supported; convert this one to PNG, as with `rsvg-convert drawing.svg -o drawing.png`"
        }
        _ => "it is no PNG, JPEG, WebP, GIF, BMP or TIFF image; convert it to one of those",
    };
    Err(error!(InvalidInput, "{problem}"))
}

pub(crate) fn check_whole(bytes: &[u8], format: ImageFormat) -> Result<()> {
    match format {
        ImageFormat::Jpeg => {
            ensure!(has_end_marker(bytes), InvalidInput, "the JPEG image is cut short; copy or download it again")
        }
        ImageFormat::Tiff => ensure!(
            !has_second_page(bytes),
            InvalidInput,
            "the TIFF file has several pages; give each as an image of its own, as `tiffsplit` writes them"
        ),
        _ => {}
    }
    Ok(())
}

/// Whether a JPEG file's scans are followed by its end marker. The decoder would fill the rest of a cut file with grey.
fn has_end_marker(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    // The segments before the first scan are skipped whole, since a thumbnail in them has an end marker too.
    let mut rest = bytes.get(2..).unwrap_or_default();
    loop {
        rest = match *rest {
            [] => return false,
            [0xff, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == END_OF_IMAGE),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            _ => &rest[1..],
        };
    }
}

/// Whether a TIFF file's second directory is a page, and not a thumbnail. The decoder reads only the first.
fn has_second_page(bytes: &[u8]) -> bool {
    let second_is_page = || {
        let mut decoder = tiff::decoder::Decoder::new(std::io::Cursor::new(bytes)).ok()?;
        decoder.more_images().then(|| decoder.next_image().ok())??;
        // Bit 0 of this tag marks a copy at a lower resolution, and bit 2 a mask.
        let kind: Option<u32> = decoder.find_tag_unsigned(tiff::tags::Tag::NewSubfileType).ok()?;
        Some(kind.unwrap_or(0) & 0b101 == 0)
    };
    second_is_page().unwrap_or(false)
}

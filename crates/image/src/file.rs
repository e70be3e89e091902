//! An image as its file has it. Only the header is read until a model needs the pixels.

use std::{
    fmt,
    fs::File,
    io::{Cursor, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, metadata::Orientation};
use sha2::{Digest, Sha256};
use tokenmill_core::{Error, Result, ensure, error};

use crate::{Size, containers};

const MAX_BYTES: usize = 64 << 20;
const MAX_PIXELS: u64 = 128_000_000;

/// The most that a decoder may allocate. A pixel has up to 8 bytes, in all but the TIFF files that hold floats.
const MAX_DECODER_BYTES: u64 = 8 * MAX_PIXELS;

/// An image for a prompt: a PNG, JPEG, WebP, GIF, BMP or TIFF file of up to 64 MiB and 128 million pixels. Clones are
/// cheap.
///
/// The model sees it turned as its EXIF data says, and on white where it is transparent. Of an animation, it sees the
/// first frame.
#[derive(Clone)]
pub struct Image(Arc<ImageFile>);

struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    /// After it has been turned upright.
    size: Size,
    hash: [u8; 32],
    /// Where it was read from, for messages.
    path: Option<PathBuf>,
}

impl Image {
    /// Reads a file. Its content decides the format, and not its extension.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_url = path.to_str().is_some_and(|path| path.starts_with("http://") || path.starts_with("https://"));
        ensure!(!is_url, InvalidInput, "an image's address is never fetched; download it first, and give the file");
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::io("read", path, &cause))?;
        Self::new(bytes, Some(path.to_owned())).map_err(|error| error.in_file(path))
    }

    /// Takes the bytes of a file.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::new(bytes.into(), None)
    }

    fn new(bytes: Vec<u8>, path: Option<PathBuf>) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, InvalidInput, "the image is over the limit of 64 MiB; save it smaller");
        let format = containers::recognize(&bytes)?;
        let size = upright_size(&bytes, format)?;
        containers::check_whole(&bytes, format)?;
        Ok(Self(Arc::new(ImageFile { hash: Sha256::digest(&bytes).into(), bytes, format, size, path })))
    }

    /// Its width in pixels, once it is upright.
    pub fn width(&self) -> usize {
        self.0.size.width
    }

    /// Its height in pixels, once it is upright.
    pub fn height(&self) -> usize {
        self.0.size.height
    }

    /// Its first frame, turned upright.
    pub(crate) fn decode(&self) -> Result<DynamicImage> {
        let ImageFile { bytes, format, size, .. } = &*self.0;
        let mut decoder = open_decoder(bytes, *format)?;
        let orientation = orientation_of(&mut decoder);
        let mut image = DynamicImage::from_decoder(decoder).map_err(|cause| unreadable(*format, &cause))?;
        image.apply_orientation(orientation);
        let has_size = (image.width() as usize, image.height() as usize) == (size.width, size.height);
        ensure!(has_size, InvalidInput, "the image does not have the size that its header gives; save it again");
        Ok(image)
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.0.hash == other.0.hash
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Image");
        fields.field("width", &self.width()).field("height", &self.height()).finish_non_exhaustive()
    }
}

/// The SHA-256 of an image's file. This and the next few are functions since [`Image`] is public API.
pub fn file_hash(image: &Image) -> [u8; 32] {
    image.0.hash
}

/// Says in an error which image it is about: by its file, or else by its `index` in the prompt.
pub fn name_image(error: Error, image: &Image, index: usize) -> Error {
    match &image.0.path {
        Some(path) => error.in_file(path),
        None => error.prepend(&format!("image {} of the prompt: ", index + 1)),
    }
}

/// An image's file as a `data:` URL.
pub fn data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.0.format.to_mime_type(), BASE64_STANDARD.encode(&image.0.bytes))
}

/// Reads a `data:` URL. Any other is refused, so that no message can make us fetch an address or read a path.
pub fn image_from_url(url: &str) -> Result<Image> {
    let (header, data) = url.trim_start().split_once(',').unwrap_or_default();
    let header = header.to_ascii_lowercase();
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte);
    ensure!(
        !url.bytes().all(is_base64),
        InvalidInput,
        "the image is no URL; put data:image/png;base64, before its Base64"
    );
    ensure!(
        header.starts_with("data:") && header.ends_with(";base64"),
        InvalidInput,
        "an image's address is never fetched; send the image itself, as in data:image/png;base64,..."
    );
    image_from_base64(data)
}

/// Reads a file in Base64, with or without padding and line breaks.
pub fn image_from_base64(text: &str) -> Result<Image> {
    let digits = Vec::from_iter(text.trim_end().trim_end_matches('=').bytes().filter(|it| !it.is_ascii_whitespace()));
    let not_base64 =
        |_| error!(InvalidInput, "the image is not in Base64; send the bytes of its file in that encoding");
    Image::from_bytes(BASE64_STANDARD_NO_PAD.decode(digits).map_err(not_base64)?)
}

fn open_decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder> {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(MAX_DECODER_BYTES);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    reader.into_decoder().map_err(|cause| unreadable(format, &cause))
}

/// Viewers show an image as it is stored if its EXIF data is damaged.
fn orientation_of(decoder: &mut impl ImageDecoder) -> Orientation {
    decoder.orientation().unwrap_or(Orientation::NoTransforms)
}

fn upright_size(bytes: &[u8], format: ImageFormat) -> Result<Size> {
    let mut decoder = open_decoder(bytes, format)?;
    let (width, height) = decoder.dimensions();
    ensure!(width > 0 && height > 0, InvalidInput, "the image has no pixels; save it again");
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS && decoder.total_bytes() <= MAX_DECODER_BYTES,
        InvalidInput,
        "the image has {width} × {height} pixels, which is over the limit of 128 million; scale it down"
    );
    let is_sideways = matches!(
        orientation_of(&mut decoder),
        Orientation::Rotate90 | Orientation::Rotate270 | Orientation::Rotate90FlipH | Orientation::Rotate270FlipH
    );
    let (width, height) = if is_sideways { (height, width) } else { (width, height) };
    Ok(Size { width: width as usize, height: height as usize })
}

fn unreadable(format: ImageFormat, cause: &ImageError) -> Error {
    let format = containers::name_of(format).unwrap_or_default();
    // A decoder's message may quote the file.
    let cause: String = cause.to_string().chars().filter(|character| !character.is_control()).take(160).collect();
    error!(InvalidInput, "the {format} image is damaged or of a rare kind ({cause}); save it again as PNG or JPEG")
}

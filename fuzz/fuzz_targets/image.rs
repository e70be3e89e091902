//! The input is an image file in any format.
#![no_main]

use tokenmill_image::{Filter, Image, Pixels, Size};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(image) = Image::from_bytes(input) else { return };
    // A small file may declare an image that takes seconds to decode.
    if Size::of(&image).area() <= 1 << 20
        && let Ok(pixels) = Pixels::decode(&image)
    {
        assert_eq!(pixels.size(), Size::of(&image));
        pixels.resize(Size::square(7), Filter::Bicubic).unwrap();
    }
});

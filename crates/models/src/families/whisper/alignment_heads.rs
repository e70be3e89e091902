//! Which of a Whisper's cross-attention heads follow the speech in time.

use crate::{
    architecture::Sizes,
    checkpoint::config::{Config, name},
};

const MAX_HEADS: usize = 512;

/// The layer and the index of each head, in ascending order. They come from the model's config, or else from OpenAI's
/// release of the same sizes, which a fine-tune keeps.
///
/// There are none if the config lists a head that the model lacks, as that of a distilled model may.
pub(super) fn find(config: &Config, sizes: &Sizes) -> Vec<(usize, usize)> {
    let mut heads: Vec<(usize, usize)> = match config.get(&name("alignment_heads", "")) {
        Some(listed) => serde_json::from_value(listed.clone()).unwrap_or_default(),
        None => published(sizes).to_vec(),
    };
    if heads.len() > MAX_HEADS || heads.iter().any(|&(layer, head)| layer >= sizes.layers || head >= sizes.heads) {
        return Vec::new();
    }
    heads.sort_unstable();
    heads
}

/// Large-v1 has the sizes of large-v2, and so gets its heads.
#[rustfmt::skip]
fn published(sizes: &Sizes) -> &'static [(usize, usize)] {
    match (sizes.width, sizes.layers, sizes.vocabulary) {
        // tiny.en
        (384, 4, 51864) => &[(1, 0), (2, 0), (2, 5), (3, 0), (3, 1), (3, 2), (3, 3), (3, 4)],
        // tiny
        (384, 4, 51865) => &[(2, 2), (3, 0), (3, 2), (3, 3), (3, 4), (3, 5)],
        // base.en
        (512, 6, 51864) => &[(3, 3), (4, 7), (5, 1), (5, 5), (5, 7)],
        // base
        (512, 6, 51865) => &[(3, 1), (4, 2), (4, 3), (4, 7), (5, 1), (5, 2), (5, 4), (5, 6)],
        // small.en
        (768, 12, 51864) => &[
            (6, 6), (7, 0), (7, 3), (7, 8), (8, 2), (8, 5), (8, 7), (9, 0), (9, 4), (9, 8), (9, 10), (10, 0), (10, 1),
            (10, 2), (10, 3), (10, 6), (10, 11), (11, 2), (11, 4),
        ],
        // small
        (768, 12, 51865) => &[(5, 3), (5, 9), (8, 0), (8, 4), (8, 7), (8, 8), (9, 0), (9, 7), (9, 9), (10, 5)],
        // medium.en
        (1024, 24, 51864) => &[
            (11, 4), (14, 1), (14, 12), (14, 14), (15, 4), (16, 0), (16, 4), (16, 9), (17, 12), (17, 14), (18, 7),
            (18, 10), (18, 15), (20, 0), (20, 3), (20, 9), (20, 14), (21, 12),
        ],
        // medium
        (1024, 24, 51865) => &[(13, 15), (15, 4), (15, 15), (16, 1), (20, 0), (23, 4)],
        // large-v2
        (1280, 32, 51865) => &[
            (10, 12), (13, 17), (16, 11), (16, 12), (16, 13), (17, 15), (17, 16), (18, 4), (18, 11), (18, 19),
            (19, 11), (21, 2), (21, 3), (22, 3), (22, 9), (22, 12), (23, 5), (23, 7), (23, 13), (25, 5), (26, 1),
            (26, 12), (27, 15),
        ],
        // large-v3
        (1280, 32, 51866) => &[
            (7, 0), (10, 17), (12, 18), (13, 12), (16, 1), (17, 14), (19, 11), (21, 4), (24, 1), (25, 6),
        ],
        // turbo
        (1280, 4, 51866) => &[(2, 4), (2, 11), (3, 3), (3, 6), (3, 11), (3, 14)],
        _ => &[],
    }
}

//! What the targets share: a folder to write in, the fixtures, and all that is done with a model file.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process,
};

use tokenmill::{LoadOptions, Tokenizer};
use tokenmill_models::{DraftVocabulary, GgufExport, Quant, Source};

/// An input holds no weights. This many bytes stand for them, which is more than any seed describes.
pub const WEIGHT_BYTES: usize = 600 << 10;

/// A folder of this process's own.
pub fn scratch() -> PathBuf {
    let folder = env::temp_dir().join(format!("tokenmill-fuzz-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// The folder of the tests' fixtures.
pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
}

/// The weight file that the seed programs refer to.
pub const BLOBS: &[u8] = include_bytes!("../../tests/fixtures/coreml/ops.mlmodelc/weights/weight.bin");

/// Reads a model as far as can be done without a device. Building a tokenizer is slow, so it is done only on request.
pub fn read_model(path: &Path, with_tokenizer: bool) {
    let Ok(source) = Source::open(path) else { return };
    if source.text().is_ok()
        && with_tokenizer
        && let Ok(tokenizer) = Tokenizer::load(path, &LoadOptions::default())
    {
        let ids = tokenizer.encode_raw("The mill's 12 wheels <|im_end|> 日本\n").unwrap_or_default();
        ids.into_iter().for_each(|id| drop(tokenizer.spelling(id)));
    }
    for architecture in
        [source.architecture(None), source.with_draft_head(None, None, DraftVocabulary::Short)].into_iter().flatten()
    {
        for weight in architecture.plan.weights() {
            let last = weight.rows() - 1;
            let mut scratch = vec![0; weight.row_bytes()];
            weight.row(0, &mut scratch);
            // Streaming reads only the parts of the tensors that a row needs.
            if let Ok(rows) = weight.read(last..last + 1, &mut vec![0; weight.row_slice_len(last..last + 1)]) {
                rows.row(last, &mut scratch);
            }
        }
    }
    if let Ok(export) = GgufExport::new(&source, Quant::Q4K) {
        export.file_bytes();
    }
}

//! Uses and damages a cache folder in turns, as a fuzzer's bytes direct.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use super::folder::{Folder, LOCK_FILE, PARTIAL_FILE};

/// Whatever is done to the files, a page comes back as it was written or not at all, and other files are left alone.
pub fn disk_cache(input: &[u8], scratch: &Path) {
    let path = scratch.join("cache");
    let page = |id: u8| vec![id; 16 * usize::from(id)];
    let _ = fs::remove_dir_all(&path);
    let Some((&limit, mut input)) = input.split_first() else { return };
    let limit = 4 * u64::from(limit);
    let Ok((mut folder, _)) = Folder::open(&path, limit, page(7).len()) else { return };
    let stranger = path.join("notes.kv");
    let mut buffer = Vec::new();
    fs::write(&stranger, "kept").unwrap();
    while let Some(&[action, id, number]) = input.split_off(..3) {
        let id = id % 8;
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(u64::from(number) << 24);
        let key = [id; 32];
        let len = page(id).len();
        let files =
            [folder.entry(&key), path.join(LOCK_FILE), path.join(PARTIAL_FILE), folder.entry(&[number % 8; 32])];
        let file = &files[usize::from(action >> 4) % files.len()];
        match action & 15 {
            0..4 => drop(folder.write(&key, time, &page(id))),
            4..7 => assert!(folder.read(&key, len, &mut buffer).is_none_or(|found| found == page(id))),
            7 => _ = folder.refresh(&key, len, time),
            8 => folder = Folder::open(&path, limit, page(7).len()).map_or(folder, |(reopened, _)| reopened),
            9 => drop(fs::remove_file(file)),
            10 => drop(fs::rename(&files[0], file)),
            11 => drop(fs::create_dir(file)),
            12 => drop(tokenmill_core::os::symlink(&stranger, file)),
            kind => {
                let mut bytes = fs::read(file).unwrap_or_default();
                let patch = input.split_off(..input.len().min(id.into())).unwrap_or_default();
                bytes.iter_mut().skip(number.into()).zip(patch).for_each(|(byte, patch)| *byte = *patch);
                if kind == 13 {
                    bytes.resize(number.into(), id);
                }
                drop(fs::remove_file(file).and_then(|()| fs::write(file, bytes)));
            }
        }
    }
    assert_eq!(fs::read(stranger).unwrap(), b"kept");
}

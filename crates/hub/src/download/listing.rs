//! Reads the hub's list of a repository's files.

use std::io::Read;

use serde_json::Value;
use tokenmill_core::error;
use tokenmill_models::is_plain_name;

use super::failure::Failure;

/// About 100,000 names.
const MAX_BYTES: usize = 10 << 20;

/// The commit, and the names that cannot lead out of the cache. There are none if the body is no such list.
pub(super) fn read(body: impl Read, repository: &str) -> Result<Option<(String, Vec<String>)>, Failure> {
    let mut bytes = Vec::new();
    body.take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Failure::Transient(cause.to_string(), None))?;
    if bytes.len() > MAX_BYTES {
        let remedy = "download the model with another tool, and give its path";
        return Err(
            error!(Download, "the list of the files of {repository} is over the limit of 10 MiB; {remedy}").into()
        );
    }
    let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let (Some(commit), Some(files)) = (json["sha"].as_str(), json["siblings"].as_array()) else { return Ok(None) };
    let names = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(|name| is_plain_name(name));
    Ok(Some((commit.to_owned(), names.map(str::to_owned).collect())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_over_10_mib_is_refused_without_another_attempt() {
        let list = r#"{"sha": "c0ffee", "siblings": [{"rfilename": "a"}]}"#;
        let padded = |len: usize| read((list.to_owned() + &" ".repeat(len - list.len())).as_bytes(), "a/b");
        assert_eq!(padded(10 << 20).ok().flatten(), Some(("c0ffee".into(), vec!["a".into()])));
        assert!(matches!(padded((10 << 20) + 1), Err(Failure::Fatal(error)) if error.to_string().contains("10 MiB")));
    }
}

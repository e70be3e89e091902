//! The part of the mock hub that serves a test's own files, at any revision.

use super::*;

pub(super) struct Commit {
    repository: String,
    revision: String,
    id: String,
    files: Vec<(String, Vec<u8>)>,
}

impl Hub {
    /// Adds a revision of a repository, and returns its commit.
    pub(super) fn publish(&self, repository: &str, revision: &str, files: &[(&str, &[u8])]) -> String {
        let commits = &mut self.state.lock().unwrap().commits;
        let id = format!("{:040x}", commits.len() + 1);
        let files = files.iter().map(|(name, bytes)| (name.to_string(), bytes.to_vec())).collect();
        commits.push(Commit { repository: repository.into(), revision: revision.into(), id: id.clone(), files });
        id
    }
}

/// As on the hub, a bad token is refused everywhere, and a gated repository shows its list of files to anyone.
pub(super) fn answer(
    state: &mut State,
    method: &str,
    path: &str,
    range: Option<(usize, usize)>,
    authorization: Option<&str>,
) -> Vec<u8> {
    let reply = |status: u16, headers: &str, body: &[u8]| {
        let head =
            format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        [head.as_bytes(), if method == "HEAD" { &[] } else { body }].concat()
    };
    if authorization.is_some_and(|given| given != "Bearer secret") {
        return reply(401, "x-error-message: Invalid credentials in Authorization header\r\n", &[]);
    }
    for Commit { repository, revision, id, files } in state.commits.iter().rev() {
        let asked = path.strip_prefix(&format!("/api/models/{repository}/revision/"));
        if asked.is_some_and(|asked| asked == id || asked == revision.replace('/', "%2F")) {
            let siblings = Vec::from_iter(files.iter().map(|(name, _)| json!({"rfilename": name})));
            return reply(200, "", json!({"sha": id, "siblings": siblings}).to_string().as_bytes());
        }
        let asked = path.strip_prefix(&format!("/{repository}/resolve/{id}/"));
        let Some((_, bytes)) = files.iter().find(|(name, _)| asked == Some(name)) else { continue };
        if repository.ends_with("gated") && authorization.is_none() {
            return reply(401, "x-error-code: GatedRepo\r\n", &[]);
        }
        let etag: String = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        let (first, last) = range.unwrap_or((0, usize::MAX));
        let part = &bytes[first..=last.min(bytes.len() - 1)];
        state.sent += if method == "GET" { part.len() } else { 0 };
        return reply(range.map_or(200, |_| 206), &format!("etag: \"{etag}\"\r\n"), part);
    }
    reply(404, "x-error-code: RevisionNotFound\r\n", &[])
}

//! What an error may say to a client of the server.

use tokenmill_core::{Error, ErrorKind};
use tokenmill_text::shorten;

/// The most characters that a client is told.
const MAX_PUBLIC: usize = 1024;

/// How those messages start that are about the server, and that a client may still read. None has a path before its first flag.
const PUBLIC_STARTS: [&str; 11] = [
    "the chat template ",
    "this model has no chat template",
    "this vocabulary ",
    "the model gave ",
    "the model's default ",
    "the model's sampling ",
    "in the model's `stop_strings`",
    "the engine ",
    "4096 requests ",
    "cannot start ",
    "cannot get ",
];

/// The message of an error, for someone who may not know the server's files and cannot set its options.
///
/// An error about the request is passed on. Any other may name a file, so unless it is known not to, only its kind is told.
/// A remedy that names a flag is left out, with all that follows it.
pub fn public_message(error: &Error) -> String {
    let message = error.to_string();
    let message = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::ContextOverflow => without_flags(&message),
        _ if PUBLIC_STARTS.iter().any(|start| message.starts_with(start)) => without_flags(&message),
        ErrorKind::Model => "the model's files have a fault; tell whoever runs the server",
        ErrorKind::Io => "a file of the server has changed or cannot be read; tell whoever runs the server",
        _ => "the server could not do the work; try again later",
    };
    shorten(message, MAX_PUBLIC).into_owned()
}

/// A message is a problem and then remedies, each after a semicolon.
fn without_flags(message: &str) -> &str {
    let names_flag = |remedy: &str| [" --", "(--", "`--"].iter().any(|start| remedy.contains(start));
    let mut parts = message.split(';');
    let problem = parts.next().unwrap_or_default();
    let remedies = parts.take_while(|remedy| !names_flag(remedy));
    &message[..problem.len() + remedies.map(|remedy| 1 + remedy.len()).sum::<usize>()]
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tokenmill_core::error;

    use super::*;

    #[test]
    fn an_unknown_error_of_the_server_shows_only_its_kind() {
        for kind in [ErrorKind::Model, ErrorKind::Io, ErrorKind::Download, ErrorKind::Runtime] {
            let known = Error::new(kind, "the chat template is secret");
            for error in [Error::new(kind, "cannot read my secret"), known.in_file(Path::new("secret"))] {
                assert!(!public_message(&error).contains("secret"), "{error}");
            }
        }
    }

    #[test]
    fn remedies_end_at_the_first_that_names_a_flag() {
        let error = error!(InvalidInput, "it is long; shorten it; or raise --context; see /srv/mill");
        assert_eq!(public_message(&error), "it is long; shorten it");
    }

    #[test]
    fn a_long_message_keeps_both_ends() {
        let message = public_message(&error!(InvalidInput, "`{}` is unknown; drop it", "é".repeat(9999)));
        assert_eq!(message, format!("`{}...{}` is unknown; drop it", "é".repeat(511), "é".repeat(491)));
    }
}

//! What an error may say to a client of the server.

use std::path::Path;

use tokenmill_core::{Error, ErrorKind};
use tokenmill_text::shorten;

/// The most characters that a client is told.
const MAX_PUBLIC: usize = 1024;

/// The message of an error, for someone who may not know the server's files and cannot set its options.
///
/// That is the error's public part. An error without one may name a file, so only its kind is told.
pub fn public_message(error: &Error) -> String {
    let message = error.public_text().unwrap_or(match error.kind() {
        ErrorKind::Model => "the model's files have a fault; tell whoever runs the server",
        ErrorKind::Io => "a file of the server has changed or cannot be read; tell whoever runs the server",
        _ => "the server could not do the work; try again later",
    });
    shorten(message, MAX_PUBLIC).into_owned()
}

/// For a client that must know why a model cannot be had: the whole message, unless that names a file of the server.
pub fn without_paths(message: &str) -> String {
    if message.split([' ', '(', '`', '"']).any(|word| Path::new(word).is_absolute()) {
        return "the server's log has the cause".into();
    }
    shorten(message, MAX_PUBLIC).into_owned()
}

#[cfg(test)]
mod tests {
    use tokenmill_core::{OptionName, error};

    use super::*;

    #[test]
    fn an_unknown_error_of_the_server_shows_only_its_kind() {
        for kind in [ErrorKind::Model, ErrorKind::Io, ErrorKind::Download, ErrorKind::Runtime] {
            let known = Error::new(kind, "the chat template is secret").public();
            for error in [Error::new(kind, "cannot read my secret"), known.in_file(Path::new("secret"))] {
                assert!(!public_message(&error).contains("secret"), "{error}");
            }
        }
    }

    #[test]
    fn remedies_end_at_the_first_that_names_an_option() {
        let error = error!(InvalidInput, "it is long; shorten it")
            .remedy("or give {}", &[OptionName::Track])
            .append("; see /srv/mill");
        assert_eq!(public_message(&error), "it is long; shorten it");
    }

    #[test]
    fn a_long_message_keeps_both_ends() {
        let message = public_message(&error!(InvalidInput, "`{}` is unknown; drop it", "é".repeat(9999)));
        assert_eq!(message, format!("`{}...{}` is unknown; drop it", "é".repeat(511), "é".repeat(491)));
    }
}

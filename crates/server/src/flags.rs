//! Names the library's options by their command-line flags. The server's log needs that as much as the command line does.

use tokenmill_core::{Error, OptionName};

/// The whole message of an error, for the person who ran the command.
pub fn message_with_flags(error: &Error) -> String {
    error.message_with(flag_of)
}

/// The flag that sets an option.
pub fn flag_of(option: OptionName) -> &'static str {
    match option {
        OptionName::Track => "--track",
    }
}

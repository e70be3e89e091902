//! `tokenmill chat`: a conversation, typed or piped.

mod entry;
mod parameters;
mod saved;
mod session;
mod slash;
mod terminal;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use tokenmill::Chat;
use tokenmill_core::ensure;

use self::{entry::EntryReader, session::Session};
use crate::{
    failure::{Failure, Outcome},
    input,
    options::{CacheArgs, LoadArgs, PromptArgs, SamplingArgs},
};

#[derive(clap::Args)]
#[command(after_help = format!("{}\n\nEach line that is piped in is a turn or a command.", slash::HELP))]
pub struct Args {
    /// The model to talk to, as with --model
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    model_word: Option<PathBuf>,
    #[command(flatten)]
    switches: Switches,
    #[command(flatten)]
    loading: LoadArgs,
    #[command(flatten)]
    prompt_args: PromptArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

#[derive(clap::Args)]
struct Switches {
    /// Print one JSON object for each reply in place of the stream
    #[arg(long)]
    json: bool,
    /// When the context is full, drop the oldest turns without asking
    #[arg(long)]
    truncate: bool,
    /// Continue all the text so far, with no chat template; control tokens in it are honoured
    #[arg(long, conflicts_with_all = ["system", "think", "no_think", "chat_template"], help_heading = "Prompt")]
    raw: bool,
    /// List the tokens of each prompt and reply on stderr
    #[arg(long, help_heading = "Looking inside")]
    show_tokens: bool,
    /// After each reply, show the time per op and per token so far on stderr
    #[arg(long, help_heading = "Looking inside")]
    profile: bool,
}

pub fn run(mut args: Args) -> Outcome {
    let model_args = &mut args.loading.model_args;
    model_args.model = args.model_word.or(model_args.model.take());
    let settings = args.sampling.settings()?;
    let mut options = args.loading.options();
    options.chat_template.clone_from(&args.prompt_args.chat_template);
    options.profile = args.switches.profile;
    args.cache.apply(&mut options);
    let (model, load_time) = args.loading.load(&options)?;
    let mut session = Session::new(model, args.prompt_args.apply(Chat::default()), settings, args.switches, load_time);
    if io::stdin().is_terminal() {
        terminal::converse(&mut session, args.loading.path())
    } else {
        read_piped(&mut session)
    }
}

fn read_piped(session: &mut Session) -> Outcome {
    let mut reader = EntryReader::default();
    for line in input::lines()? {
        let Some(entry) = reader.push(&line?) else { continue };
        match session.take(&entry) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(Failure::Error(error)) if session.could_truncate(&entry, &error) => {
                return Err(error.append("; or give --truncate to drop the oldest turns").into());
            }
            Err(failure) => return Err(failure),
        }
    }
    ensure!(!reader.is_inside_quotes(), InvalidInput, r#"the input ends inside """; close the quotes"#);
    Ok(())
}

//! `tokenmill chat`: a conversation, typed or piped.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use tokenmill::{Chat, Conversation, Model, Settings};
use tokenmill_core::error;
use tokenmill_server::cutoff::RequiredOutput;

use super::reply;
use crate::{
    failure::{Failure, Outcome},
    input,
    options::{CacheArgs, LoadArgs, PromptArgs, SamplingArgs},
    output::{self, note},
    signals,
};

const HELP: &str = "Ctrl-C stops a reply, /reset starts afresh, and Ctrl-D or /exit leaves.";

#[derive(clap::Args)]
#[command(after_help = format!("{HELP}\nEach line that is piped in is a turn."))]
pub struct Args {
    /// Print one JSON object for each reply in place of the stream
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: LoadArgs,
    #[command(flatten)]
    prompt_args: PromptArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

struct Session {
    model: Model,
    conversation: Conversation,
    settings: Settings,
    load_time: Duration,
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let settings = args.sampling.settings()?;
    let mut options = args.loading.options();
    options.chat_template.clone_from(&args.prompt_args.chat_template);
    args.cache.apply(&mut options);
    let (model, load_time) = args.loading.load(&options)?;
    let conversation = model.conversation(args.prompt_args.apply(Chat::default()));
    let mut session = Session { model, conversation, settings, load_time, json: args.json };
    if io::stdin().is_terminal() {
        note!("Chatting with {}. {HELP}", args.loading.path().display());
        return session.converse();
    }
    for line in input::lines()? {
        if !session.take(&line?)? {
            break;
        }
    }
    Ok(())
}

impl Session {
    fn converse(&mut self) -> Outcome {
        let broken = |cause: ReadlineError| error!(Io, "cannot read from the terminal: {cause}");
        // The prompt goes to the terminal even if stdout is a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let mut editor = DefaultEditor::with_config(config).map_err(broken)?;
        loop {
            match editor.readline("> ") {
                Ok(line) => match self.take(&line) {
                    Ok(true) => {}
                    Ok(false) => return Ok(()),
                    // The user can try something else.
                    Err(Failure::Error(error)) => {
                        output::library_error(&error);
                        note!("{HELP}");
                    }
                    Err(failure) => return Err(failure),
                },
                Err(ReadlineError::Interrupted) => note!("{HELP}"),
                Err(ReadlineError::Eof) => return Ok(()),
                Err(cause) => return Err(broken(cause).into()),
            }
        }
    }

    /// Runs a slash command or answers a message, and returns whether the chat continues.
    fn take(&mut self, line: &str) -> Outcome<bool> {
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(false),
            "/help" => note!("{HELP}"),
            "/reset" => {
                self.conversation.reset();
                note!("The conversation starts afresh.");
            }
            _ => {
                let mut turn = self.conversation.send(input::unix_lines(line.trim_end()), &self.settings)?;
                signals::cancelling(turn.canceller(), || reply::stream(&mut turn, self.json)).0?;
                let reply = turn.finish()?;
                reply::print_summary(&reply, self.model.info(), self.load_time, self.json)?;
                reply::check_ending(&reply, RequiredOutput::by_settings(&self.settings), self.model.info(), self.json)?;
            }
        }
        Ok(true)
    }
}

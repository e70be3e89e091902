//! The commands of a chat, with Ollama's spellings too.

use std::path::Path;

use tokenmill::{Chat, Image, Message, Result};
use tokenmill_core::{ensure, error};
use tokenmill_image::Pixels;

use super::{entry::split_word, parameters, saved, session::Session};
use crate::{failure::Outcome, options::hardware, output::note};

pub const HELP: &str = "\
Commands:
  /image [FILE]        Show the model an image with your next message; with no file, take those images back
  /system [TEXT]       Replace the system prompt; with no text, show it; with \"\", remove it
  /set NAME VALUE      Set temperature, top_p, max_tokens, seed, stop or another parameter
  /set SWITCH          think, nothink, format json, noformat, verbose, quiet, truncate, notruncate, history, nohistory
  /show WHAT           info, system, parameters or template
  /undo                Take back the last turn
  /clear               Start afresh, with the same system prompt (or /reset)
  /save FILE           Save the conversation as JSON, which `run --messages` reads too
  /load FILE           Go on from a saved conversation
  /help                Show this (or /?)
  /bye                 Leave (or /exit, /quit, Ctrl-D)
  \"\"\"                  Begin and end a message of several lines, or one that starts with a slash
Ctrl-C stops a reply.";

/// Runs a command, and returns whether the chat continues.
pub fn run(session: &mut Session, name: &str, rest: &str) -> Outcome<bool> {
    let takes_text = !matches!(name, "/clear" | "/reset" | "/undo");
    ensure!(takes_text || rest.is_empty(), InvalidInput, "{name} takes no text; put it on a line of its own");
    match name {
        "/bye" | "/exit" | "/quit" => return Ok(false),
        "/help" | "/?" => note!("{HELP}"),
        "/clear" | "/reset" => {
            session.chat.messages.retain(|message| message.role() == "system");
            session.images.clear();
            note!("The conversation starts afresh.");
        }
        "/image" => add_image(session, rest)?,
        "/undo" => undo(&mut session.chat.messages),
        "/system" => set_system(session, rest)?,
        "/set" => set(session, rest)?,
        "/show" => show(session, rest)?,
        "/save" => saved::save(&session.chat.messages, file_name(name, rest)?)?,
        "/load" => {
            let messages = saved::load(file_name(name, rest)?)?;
            let has_images = messages.iter().any(|message| message.images().next().is_some());
            ensure!(!has_images || !session.switches.raw, InvalidInput, "--raw has no template to put its images in");
            session.chat.messages = messages;
        }
        _ => {
            return Err(error!(
                InvalidInput,
                r#"there is no command {name}; see /help, or put """ around a message that starts so"#
            )
            .into());
        }
    }
    Ok(true)
}

fn file_name<'a>(command: &str, rest: &'a str) -> Result<&'a Path> {
    ensure!(!rest.is_empty(), InvalidInput, "{command} needs the name of a file, as in: {command} notes.json");
    Ok(Path::new(rest.trim_matches(['"', '\''])))
}

fn add_image(session: &mut Session, file: &str) -> Result<()> {
    if file.is_empty() {
        session.images.clear();
        note!("Your next message has no image; add one as in: /image photo.jpg");
        return Ok(());
    }
    ensure!(!session.switches.raw, InvalidInput, "--raw has no template to put an image in");
    // A terminal escapes the spaces in the name of a file that is dropped on it.
    let path = saved::expand(file_name("/image", file)?);
    let path = if path.exists() { path } else { path.to_string_lossy().replace("\\ ", " ").into() };
    let image = Image::from_file(&path)?;
    // These fail now, and not with the next message, if the file is damaged or the model cannot see.
    Pixels::decode(&image).map_err(|error| error.in_file(&path))?;
    let alone = Chat::new(vec![Message::user("").with_image(image.clone())]);
    session.model.encode_prompt(&alone.into(), &session.settings)?;
    note!("Your next message has this image of {} × {} pixels.", image.width(), image.height());
    session.images.push(image);
    Ok(())
}

fn undo(messages: &mut Vec<Message>) {
    match messages.iter().rposition(|message| message.role() == "user") {
        Some(last) => {
            messages.truncate(last);
            note!("The last turn is taken back.");
        }
        None => note!("There is no turn to take back."),
    }
}

fn set_system(session: &mut Session, text: &str) -> Result<()> {
    ensure!(!session.switches.raw, InvalidInput, "--raw has no template to put a system prompt in");
    if text.is_empty() {
        return show(session, "system");
    }
    let unquoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    let text = unquoted.filter(|text| !text.contains('"')).unwrap_or(text);
    let messages = &mut session.chat.messages;
    let old = messages.iter().take_while(|message| message.role() == "system").count();
    messages.splice(..old, (!text.is_empty()).then(|| Message::system(text)));
    note!("The system prompt is {}.", if text.is_empty() { "removed" } else { "set" });
    Ok(())
}

fn set(session: &mut Session, words: &str) -> Result<()> {
    match split_word(words) {
        ("system", text) => return set_system(session, text),
        ("think", level @ ("" | "true" | "low" | "medium" | "high")) => {
            let can_think = session.model.info().can_think && !session.switches.raw;
            ensure!(can_think, InvalidInput, "this model has no thinking mode here");
            session.chat.think = Some(true);
            if !matches!(level, "" | "true") {
                session.chat.variables.insert("reasoning_effort".into(), level.into());
            }
        }
        ("nothink", "") | ("think", "false") => session.chat.think = Some(false),
        ("wordwrap" | "nowordwrap", "") => {
            note!("Lines are always left to the terminal to wrap.");
            return Ok(());
        }
        ("format", "json") => {
            session.settings.json_schema = Some(serde_json::json!({"type": "object"}));
            session.settings.grammar = None;
        }
        ("noformat", "") => (session.settings.json_schema, session.settings.grammar) = (None, None),
        (switch @ ("verbose" | "quiet"), "") => session.is_verbose = switch == "verbose",
        (switch @ ("truncate" | "notruncate"), "") => session.switches.truncate = switch == "truncate",
        (switch @ ("history" | "nohistory"), "") => session.keeps_history = switch == "history",
        ("parameter", rest) => parameters::set(&mut session.settings, rest)?,
        _ => parameters::set(&mut session.settings, words)?,
    }
    note!("Set {}.", words.strip_prefix("parameter").unwrap_or(words).trim());
    Ok(())
}

fn show(session: &Session, what: &str) -> Result<()> {
    let info = session.model.info();
    match what {
        "" | "info" => note!(
            "{}: {}, {} parameters, a context of {} tokens, on {}",
            info.path.display(),
            info.family,
            info.parameters,
            info.context,
            hardware(info)
        ),
        "system" => {
            let system = session.chat.messages.first().filter(|message| message.role() == "system");
            note!("{}", system.map_or("There is no system prompt.", Message::content));
        }
        "parameters" => note!("{}", parameters::describe(&session.settings)),
        "template" => note!("{}", session.model.tokenizer().chat_template().unwrap_or("There is no chat template.")),
        _ => return Err(error!(InvalidInput, "/show takes info, system, parameters or template")),
    }
    Ok(())
}

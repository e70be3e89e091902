//! Parses a Go template into a tree.

use std::{collections::HashSet, vec};

use super::{
    Outcome,
    lexer::{Piece, Token, lex},
};

/// Published templates take under 10 KiB.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// The deepest nesting of blocks, and of parentheses. It bounds the stack of the parser and of the interpreter.
const MAX_DEPTH: usize = 32;

pub(super) struct Program {
    pub nodes: Vec<Node>,
    /// The name of every field that it reads.
    fields: HashSet<String>,
}

impl Program {
    pub fn uses(&self, field: &str) -> bool {
        self.fields.contains(field)
    }
}

pub(super) enum Node {
    Text(String),
    /// It prints the pipeline's value, unless that goes to a variable.
    Action(Pipeline),
    /// An `if` or a `with`, and each of its `else if` and `else with`.
    Choice {
        branches: Vec<Branch>,
        otherwise: Vec<Node>,
    },
    Range {
        pipeline: Pipeline,
        body: Vec<Node>,
        otherwise: Vec<Node>,
    },
    Break,
    Continue,
    /// Ollama cuts a chat's last exchange after the first `.Response` that the source prints, even in a branch that is
    /// not taken. This follows that action, and each block around it.
    AfterResponse,
}

pub(super) struct Branch {
    pub condition: Pipeline,
    /// Whether the condition's value becomes `.`, as in `with`.
    pub sets_dot: bool,
    pub body: Vec<Node>,
}

pub(super) struct Pipeline {
    /// The variables that get its value.
    pub variables: Vec<String>,
    /// Whether they are new (`:=`), and not assigned to (`=`).
    pub declares: bool,
    /// Each is an operand, or a function with its arguments. Its value is the last argument of the next.
    pub commands: Vec<Vec<Operand>>,
}

/// A term, and the fields that are taken from it in turn.
pub(super) struct Operand {
    pub term: Term,
    pub fields: Vec<String>,
}

pub(super) enum Term {
    Dot,
    Variable(String),
    Function(String),
    Nil,
    Bool(bool),
    Int(i64),
    Text(String),
    Parentheses(Pipeline),
}

pub(super) fn parse(source: &str) -> Outcome<Program> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err("is over the limit of 256 KiB for a Go template".into());
    }
    let mut parser = Parser { pieces: lex(source)?.into_iter(), fields: HashSet::new(), is_after_response: false };
    match parser.block(0)? {
        (nodes, None) => Ok(Program { nodes, fields: parser.fields }),
        _ => Err("has an `end` or an `else` outside any block".into()),
    }
}

struct Parser<'a> {
    pieces: vec::IntoIter<Piece<'a>>,
    fields: HashSet<String>,
    is_after_response: bool,
}

impl<'a> Parser<'a> {
    /// Parses up to an `else` or an `end`, and returns that action too.
    fn block(&mut self, depth: usize) -> Outcome<(Vec<Node>, Option<Vec<Token<'a>>>)> {
        check_depth(depth)?;
        let mut nodes = Vec::new();
        while let Some(piece) = self.pieces.next() {
            let tokens = match piece {
                Piece::Text(text) => {
                    nodes.push(Node::Text(text.to_owned()));
                    continue;
                }
                Piece::Action(tokens) => tokens,
            };
            nodes.push(match &tokens[..] {
                [Token::Word("else" | "end"), ..] => return Ok((nodes, Some(tokens))),
                [Token::Word("if" | "with"), ..] => self.choice(tokens, depth + 1)?,
                [Token::Word("range"), rest @ ..] => {
                    let pipeline = self.whole_pipeline(rest)?;
                    let (body, ending) = self.block(depth + 1)?;
                    Node::Range { pipeline, body, otherwise: self.otherwise(ending, depth + 1)? }
                }
                [Token::Word("break")] => Node::Break,
                [Token::Word("continue")] => Node::Continue,
                [Token::Word(keyword @ ("define" | "template" | "block")), ..] => {
                    return Err(format!("uses Go's `{keyword}`, which is not supported"));
                }
                tokens => {
                    self.is_after_response |= tokens.contains(&Token::Word(".Response"));
                    Node::Action(self.whole_pipeline(tokens)?)
                }
            });
            nodes.extend(self.is_after_response.then_some(Node::AfterResponse));
        }
        Ok((nodes, None))
    }

    fn choice(&mut self, mut opening: Vec<Token<'a>>, depth: usize) -> Outcome<Node> {
        let mut branches = Vec::new();
        loop {
            let condition = self.whole_pipeline(&opening[1..])?;
            let (body, ending) = self.block(depth)?;
            branches.push(Branch { condition, sets_dot: opening[0] == Token::Word("with"), body });
            match ending.as_deref() {
                Some([Token::Word("else"), next @ ..]) if matches!(next, [Token::Word("if" | "with"), ..]) => {
                    opening = next.to_vec();
                }
                _ => return Ok(Node::Choice { branches, otherwise: self.otherwise(ending, depth)? }),
            }
        }
    }

    /// Parses the `else` block, if that is what ended a body.
    fn otherwise(&mut self, ending: Option<Vec<Token<'a>>>, depth: usize) -> Outcome<Vec<Node>> {
        let (nodes, ending) = match ending.as_deref() {
            Some([Token::Word("else")]) => self.block(depth)?,
            _ => (Vec::new(), ending),
        };
        match ending.as_deref() {
            Some([Token::Word("end")]) => Ok(nodes),
            _ => Err("has a block without its `end`".into()),
        }
    }

    fn whole_pipeline(&mut self, mut tokens: &[Token]) -> Outcome<Pipeline> {
        let pipeline = self.pipeline(&mut tokens, 0)?;
        if tokens.is_empty() { Ok(pipeline) } else { Err("has a `)` without its `(`".into()) }
    }

    /// Parses up to a closing parenthesis, or to the end.
    fn pipeline(&mut self, tokens: &mut &[Token], depth: usize) -> Outcome<Pipeline> {
        use Token::{Assign, Close, Comma, Declare, Pipe, Word};
        check_depth(depth)?;
        let (variables, declares, rest) = match *tokens {
            [Word(name), sign @ (Declare | Assign), rest @ ..] => (vec![*name], *sign == Declare, rest),
            [Word(key), Comma, Word(item), sign @ (Declare | Assign), rest @ ..] => {
                (vec![*key, *item], *sign == Declare, rest)
            }
            all => (Vec::new(), false, all),
        };
        *tokens = rest;
        let mut commands = Vec::new();
        loop {
            let mut command = vec![self.operand(tokens, depth)?];
            while !matches!(tokens, [] | [Pipe | Close(_), ..]) {
                command.push(self.operand(tokens, depth)?);
            }
            commands.push(command);
            let [Pipe, rest @ ..] = *tokens else { break };
            *tokens = rest;
        }
        Ok(Pipeline { variables: variables.into_iter().map(str::to_owned).collect(), declares, commands })
    }

    fn operand(&mut self, tokens: &mut &[Token], depth: usize) -> Outcome<Operand> {
        let (term, fields) = match tokens.split_off_first() {
            Some(Token::Text(text)) => (Term::Text(text.clone()), ""),
            Some(Token::Word(word)) => term_of_word(word)?,
            Some(Token::Open) => {
                let pipeline = self.pipeline(tokens, depth + 1)?;
                let Some(Token::Close(fields)) = tokens.split_off_first() else {
                    return Err("has a `(` without its `)`".into());
                };
                (Term::Parentheses(pipeline), *fields)
            }
            _ => return Err("has an action that lacks a value".into()),
        };
        let fields = Vec::from_iter(fields.split('.').filter(|field| !field.is_empty()).map(str::to_owned));
        self.fields.extend(fields.iter().cloned());
        Ok(Operand { term, fields })
    }
}

/// Also returns the fields that follow the term.
fn term_of_word(word: &str) -> Outcome<(Term, &str)> {
    let (name, fields) = word.split_once('.').unwrap_or((word, ""));
    let term = match name {
        "" => Term::Dot,
        "nil" => Term::Nil,
        "true" | "false" => Term::Bool(name == "true"),
        _ if name.starts_with('$') => Term::Variable(name.to_owned()),
        _ if name.starts_with(char::is_alphabetic) => Term::Function(name.to_owned()),
        _ => Term::Int(word.parse().map_err(|_| format!("has the number `{word}`, but only integers are supported"))?),
    };
    Ok((term, fields))
}

fn check_depth(depth: usize) -> Outcome<()> {
    if depth <= MAX_DEPTH { Ok(()) } else { Err(format!("is nested over {MAX_DEPTH} levels deep")) }
}

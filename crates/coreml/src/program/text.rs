//! Parses `model.mil`, the MIL text that Apple's compiler writes. The parser does not recurse, so deep nesting cannot
//! overflow the stack.

use encoding_rs::UTF_8;
use tokenmill_core::{Error, Result, error};

use super::{Argument, Blobs, Content, Function, Literal, Op, Port, Scalar, Type, clamped};

struct Parser<'a, 'b> {
    text: &'a str,
    rest: &'a str,
    blobs: &'b mut Blobs<'b>,
}

pub(crate) fn parse<'b>(bytes: &[u8], blobs: &'b mut Blobs<'b>) -> Result<Vec<Function>> {
    let (text, _) = UTF_8.decode_with_bom_removal(bytes);
    let mut parser = Parser { text: &text, rest: &text, blobs };
    parser.expect("program")?;
    parser.skip_group("(")?;
    parser.skip_attributes()?;
    parser.expect("{")?;
    let mut functions = Vec::new();
    while !parser.accept("}") {
        functions.push(parser.function()?);
    }
    Ok(functions)
}

impl<'a> Parser<'a, '_> {
    /// Takes the next token: a word, a number, a string with its quotes, or one other character. It is empty at the
    /// end.
    fn next(&mut self) -> &'a str {
        self.rest = self.rest.trim_ascii_start();
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.+-@".contains(byte);
        let len = match self.rest.as_bytes() {
            [b'"', inside @ ..] => {
                let mut is_escaped = false;
                let is_end = |&byte: &u8| {
                    let was_escaped = is_escaped;
                    is_escaped = !was_escaped && byte == b'\\';
                    byte == b'"' && !was_escaped
                };
                inside.iter().position(is_end).map_or(self.rest.len(), |end| end + 2)
            }
            bytes => match bytes.iter().take_while(|byte| is_word(byte)).count() {
                0 => self.rest.chars().next().map_or(0, char::len_utf8),
                len => len,
            },
        };
        let (token, rest) = self.rest.split_at(len);
        self.rest = rest;
        token
    }

    /// The token after `skipped` others.
    fn peek(&mut self, skipped: usize) -> &'a str {
        let rest = self.rest;
        let token = (0..=skipped).fold("", |_, _| self.next());
        self.rest = rest;
        token
    }

    fn accept(&mut self, token: &str) -> bool {
        self.peek(0) == token && self.next() == token
    }

    fn unexpected(&self, found: &str, expected: &str) -> Error {
        let line = self.text[..self.text.len() - self.rest.len()].matches('\n').count() + 1;
        match found {
            "" => error!(Model, "it is truncated at line {line}"),
            _ => {
                error!(Model, "line {line} has {:?} in place of {expected}", String::from_iter(found.chars().take(40)))
            }
        }
    }

    fn expect(&mut self, expected: &str) -> Result<()> {
        let found = self.next();
        if found == expected { Ok(()) } else { Err(self.unexpected(found, &format!("`{expected}`"))) }
    }

    fn name(&mut self) -> Result<String> {
        let found = self.next();
        let is_name = found.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_');
        if is_name { Ok(found.to_owned()) } else { Err(self.unexpected(found, "a name")) }
    }

    /// Items with commas between them, up to and including `end`.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Skips a bracketed group, and calls `leaf` for each token in it that is not punctuation.
    fn group(&mut self, opening: &str, mut leaf: impl FnMut(&'a str) -> Option<()>) -> Result<()> {
        self.expect(opening)?;
        let mut depth = 1usize;
        while depth > 0 {
            match self.next() {
                "(" | "[" | "{" => depth += 1,
                ")" | "]" | "}" => depth -= 1,
                "<" if opening == "<" => depth += 1,
                ">" if opening == "<" => depth -= 1,
                "," => {}
                token if !token.is_empty() && leaf(token).is_some() => {}
                token => return Err(self.unexpected(token, "a value of the declared type")),
            }
        }
        Ok(())
    }

    fn skip_group(&mut self, opening: &str) -> Result<()> {
        self.group(opening, |_| Some(()))
    }

    fn skip_attributes(&mut self) -> Result<()> {
        if self.peek(0) == "[" { self.skip_group("[") } else { Ok(()) }
    }

    fn function(&mut self) -> Result<Function> {
        self.expect("func")?;
        let name = self.name()?;
        self.skip_group("<")?;
        self.expect("(")?;
        let parameters = self.list(")", Self::port)?;
        self.skip_attributes()?;
        self.expect("{")?;
        let mut ops = Vec::new();
        while !self.accept("}") {
            ops.push(self.op()?);
        }
        ["-", ">", "("].into_iter().try_for_each(|token| self.expect(token))?;
        let results = self.list(")", Self::name)?;
        self.expect(";")?;
        Function::new(name, parameters, ops, &results)
    }

    fn op(&mut self) -> Result<Op> {
        let outputs = if self.peek(1) == "(" { Vec::new() } else { self.list("=", Self::port)? };
        let kind = self.name()?;
        self.expect("(")?;
        let mut arguments = self.list(")", Self::binding)?;
        if self.accept("[") {
            arguments.extend(self.list("]", Self::binding)?.into_iter().filter(|(name, _)| name != "name"));
        }
        // Skip the blocks of a control flow op. The op itself is rejected later, by its name.
        while !self.accept(";") {
            match self.peek(0) {
                opening @ ("(" | "{" | "[") => self.skip_group(opening)?,
                token @ ("" | "}" | "=") => return Err(self.unexpected(token, "`;`")),
                _ => drop(self.next()),
            }
        }
        Ok(Op { kind, arguments, outputs })
    }

    fn binding(&mut self) -> Result<(String, Vec<Argument>)> {
        let name = self.name()?;
        self.expect("=")?;
        Ok((name, if self.accept("(") { self.list(")", Self::argument)? } else { vec![self.argument()?] }))
    }

    fn argument(&mut self) -> Result<Argument> {
        if matches!(self.peek(1), "(" | "<") {
            self.literal().map(Argument::Literal)
        } else {
            self.name().map(Argument::Name)
        }
    }

    fn port(&mut self) -> Result<Port> {
        Ok(Port { kind: self.kind()?, name: self.name()? })
    }

    fn kind(&mut self) -> Result<Type> {
        let is_state = self.accept("state") && self.accept("<");
        let kind = match self.name()?.as_str() {
            "tensor" => {
                self.expect("<")?;
                let scalar = Scalar::named(self.next());
                [",", "["].into_iter().try_for_each(|token| self.expect(token))?;
                let shape = self.list("]", |parser| match parser.next() {
                    "?" => Ok(None),
                    len => len.parse().map(Some).map_err(|_| parser.unexpected(len, "a length")),
                })?;
                self.expect(">")?;
                Type::tensor(scalar, shape)?
            }
            _ if self.peek(0) == "<" => self.skip_group("<").map(|()| Type::OTHER)?,
            scalar => Type::tensor(Scalar::named(scalar), Vec::new())?,
        };
        if is_state {
            self.expect(">")?;
        }
        Ok(Type { is_state, ..kind })
    }

    fn literal(&mut self) -> Result<Literal> {
        let kind = self.kind()?;
        if self.peek(1) == "BLOBFILE" {
            let content = self.blob(kind.scalar)?;
            return Literal::new(&kind, content);
        }
        let mut content = match kind.scalar {
            Scalar::Other => Content::Other,
            Scalar::Text => Content::Text(String::new()),
            scalar if scalar.is_float() => Content::Floats(Vec::new()),
            _ => Content::Ints(Vec::new()),
        };
        self.group("(", |token| {
            match &mut content {
                Content::Floats(values) => values.push(float(token)?),
                Content::Ints(values) => values.push(integer(token)?),
                Content::Text(text) => text.push_str(unquoted(token)?),
                Content::Bytes(_) | Content::Other => {}
            }
            Some(())
        })?;
        Literal::new(&kind, content)
    }

    /// Parses `(BLOBFILE(path = …, offset = …))`, in which the path is the only string and the offset the only number.
    fn blob(&mut self, scalar: Scalar) -> Result<Content> {
        let mut path = None;
        let mut offset = None;
        self.group("(", |token| {
            path = unquoted(token).or(path);
            offset = token.parse().ok().or(offset);
            Some(())
        })?;
        let (path, offset) = path.zip(offset).ok_or_else(|| self.unexpected("BLOBFILE", "a path and an offset"))?;
        (self.blobs)(path, offset, scalar).map(Content::Bytes)
    }
}

fn unquoted(token: &str) -> Option<&str> {
    token.strip_prefix('"')?.strip_suffix('"')
}

fn integer(token: &str) -> Option<i32> {
    match token {
        "true" => Some(1),
        "false" => Some(0),
        _ => token.parse::<i128>().ok().map(clamped),
    }
}

/// Reads C's hexadecimal form, such as `-0x1.8p-3`, and whatever Rust reads.
fn float(token: &str) -> Option<f32> {
    let (sign, size) = token.strip_prefix('-').map_or((1.0, token), |size| (-1.0, size));
    let Some(hex) = size.strip_prefix("0x") else { return token.parse().ok() };
    let (digits, exponent) = hex.split_once('p')?;
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut digits = whole.chars().chain(fraction.chars());
    let mantissa = digits.try_fold(0.0, |value, digit| Some(16.0 * value + f64::from(digit.to_digit(16)?)))?;
    Some((sign * mantissa * (exponent.parse::<f64>().ok()? - 4.0 * fraction.len() as f64).exp2()) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_read_as_c_writes_them() {
        assert_eq!(float("0x1.8p-3"), Some(0.1875));
        assert_eq!(float("-0x1p+0"), Some(-1.0));
        assert_eq!(float("0x0p+0"), Some(0.0));
        assert_eq!(float("0x1.1p-20"), Some(17.0 / (1 << 24) as f32));
        assert_eq!(float("-inf"), Some(f32::NEG_INFINITY));
        assert_eq!(float("2.5"), Some(2.5));
        assert_eq!(float("0x1.g"), None);
        assert_eq!(float("x"), None);
    }

    /// These fixtures come without weights, so each blob is replaced by zeros of the right size.
    #[test]
    #[ignore = "needs TOKENMILL_FIXTURES"]
    fn text_from_the_compiler_is_read() {
        let folder = crate::tests::external_fixture("coreml/mil");
        let mut count = 0;
        for entry in folder.read_dir().unwrap() {
            let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
            let mut counts = text.match_indices("(BLOBFILE").map(|(at, _)| {
                let lens = &text[text[..at].rfind('[').unwrap() + 1..at - 2];
                lens.split(", ").filter_map(|len| len.parse::<usize>().ok()).product::<usize>()
            });
            let mut blobs = |path: &str, offset, scalar: Scalar| {
                assert!(path.starts_with("@model_path/weights/") && offset % 64 == 0);
                Ok(vec![0; (counts.next().unwrap() * scalar.bits()).div_ceil(8)].into())
            };
            let functions = parse(text.as_bytes(), &mut blobs).unwrap();
            assert_eq!(functions.len(), text.matches("    func ").count());
            let statements = text.lines().filter(|line| line.starts_with("            ")).count();
            assert_eq!(functions.iter().map(|function| function.ops.len()).sum::<usize>(), statements);
            count += 1;
        }
        assert_eq!(count, 8);
    }
}

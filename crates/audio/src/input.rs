//! Buffered bytes with look-ahead, the same whether they come from a file or a pipe.

use std::{
    io::{self, Cursor, Read, Seek, SeekFrom, Write},
    sync::{Arc, Mutex, PoisonError},
};

use crate::error::{AudioError, AudioResult};

const CHUNK: usize = 16 << 10;

pub(crate) trait Seekable: Read + Seek + Send {}
impl<T: Read + Seek + Send> Seekable for T {}

pub(crate) enum Source {
    Stream(Box<dyn Read + Send>),
    /// Several inputs may share this reader, so each seeks before it reads.
    Seekable(Arc<Mutex<dyn Seekable>>),
}

impl Source {
    pub(crate) fn seekable(reader: impl Seekable + 'static) -> Self {
        Self::Seekable(Arc::new(Mutex::new(reader)))
    }
}

pub(crate) struct Input {
    source: Source,
    buffer: Vec<u8>,
    /// How much of `buffer` is consumed.
    used: usize,
    position: u64,
    ended: bool,
}

impl Input {
    pub(crate) fn new(source: Source) -> Self {
        Self { source, buffer: Vec::new(), used: 0, position: 0, ended: false }
    }

    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// The next `count` bytes, or fewer at the end. Memory grows only with the bytes that really arrive.
    pub(crate) fn peek(&mut self, count: usize) -> AudioResult<&[u8]> {
        while self.buffer.len() - self.used < count && !self.ended {
            if self.used >= self.buffer.len() / 2 {
                self.buffer.drain(..self.used);
                self.used = 0;
            }
            let mut chunk = [0; CHUNK];
            let result = match &mut self.source {
                Source::Stream(reader) => reader.read(&mut chunk),
                Source::Seekable(reader) => {
                    let mut reader = reader.lock().unwrap_or_else(PoisonError::into_inner);
                    let unread = self.position + (self.buffer.len() - self.used) as u64;
                    reader.seek(SeekFrom::Start(unread)).and_then(|_| reader.read(&mut chunk))
                }
            };
            match result {
                Ok(0) => self.ended = true,
                Ok(length) => self.buffer.extend_from_slice(&chunk[..length]),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        let rest = &self.buffer[self.used..];
        Ok(&rest[..count.min(rest.len())])
    }

    /// Up to `count` bytes that start `offset` bytes ahead.
    pub(crate) fn peek_at(&mut self, offset: usize, count: usize) -> AudioResult<&[u8]> {
        Ok(self.peek(offset + count)?.get(offset..).unwrap_or_default())
    }

    /// Moves past bytes that were peeked.
    pub(crate) fn consume(&mut self, count: usize) {
        self.used += count;
        self.position += count as u64;
    }

    pub(crate) fn take(&mut self, count: usize) -> AudioResult<Vec<u8>> {
        let bytes = self.peek(count)?.get(..count).ok_or(AudioError::Truncated)?.to_vec();
        self.consume(count);
        Ok(bytes)
    }

    pub(crate) fn skip(&mut self, mut count: u64) -> AudioResult<()> {
        while count > 0 {
            let length = self.peek(count.min(CHUNK as u64) as usize)?.len();
            if length == 0 {
                return Err(AudioError::Truncated);
            }
            self.consume(length);
            count -= length as u64;
        }
        Ok(())
    }

    /// Prepares for [`Self::seek`], copying a stream to a temporary file, and returns the length.
    pub(crate) fn make_seekable(&mut self) -> AudioResult<u64> {
        let length = match &mut self.source {
            Source::Seekable(reader) => reader.lock().unwrap_or_else(PoisonError::into_inner).seek(SeekFrom::End(0))?,
            Source::Stream(reader) => {
                let mut spool = || {
                    let mut file = tempfile::tempfile()?;
                    file.seek(SeekFrom::Start(self.position))?;
                    file.write_all(&self.buffer[self.used..])?;
                    if !self.ended {
                        io::copy(reader, &mut file)?;
                    }
                    io::Result::Ok((file.stream_position()?, file))
                };
                let (length, file) =
                    spool().map_err(|cause| io::Error::other(format!("copying it to a temporary file: {cause}")))?;
                self.source = Source::seekable(file);
                length
            }
        };
        self.jump(self.position)?;
        Ok(length)
    }

    /// A second input at the same position, which moves independently. A stream is first copied to a temporary file.
    pub(crate) fn fork(&mut self) -> AudioResult<Self> {
        self.make_seekable()?;
        let Source::Seekable(reader) = &self.source else {
            return Err(AudioError::Io(io::ErrorKind::NotSeekable.into()));
        };
        Ok(Self { position: self.position, ..Self::new(Source::Seekable(reader.clone())) })
    }

    /// A second input for looking ahead by at least `count` bytes. For a stream, those bytes are held in memory.
    pub(crate) fn preview(&mut self, count: usize) -> AudioResult<Self> {
        if self.can_seek() {
            return self.fork();
        }
        Ok(Self::new(Source::seekable(Cursor::new(self.peek(count)?.to_vec()))))
    }

    pub(crate) fn can_seek(&self) -> bool {
        matches!(self.source, Source::Seekable(_))
    }

    pub(crate) fn seek(&mut self, position: u64) -> AudioResult<()> {
        match position.checked_sub(self.position) {
            Some(ahead) if ahead <= (self.buffer.len() - self.used) as u64 => self.consume(ahead as usize),
            _ => self.jump(position)?,
        }
        Ok(())
    }

    fn jump(&mut self, position: u64) -> io::Result<()> {
        if !self.can_seek() {
            return Err(io::ErrorKind::NotSeekable.into());
        }
        self.buffer.clear();
        self.used = 0;
        self.position = position;
        self.ended = false;
        Ok(())
    }
}

/// The `length` bytes at offset `at` of a header.
pub(crate) fn field(bytes: &[u8], at: usize, length: usize) -> AudioResult<&[u8]> {
    bytes.get(at..).and_then(|rest| rest.get(..length)).ok_or(AudioError::Damaged("a header is too short"))
}

/// A big-endian field.
pub(crate) fn be(bytes: &[u8], at: usize, length: usize) -> AudioResult<u64> {
    Ok(field(bytes, at, length)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// A little-endian field.
pub(crate) fn le(bytes: &[u8], at: usize, length: usize) -> AudioResult<u64> {
    Ok(field(bytes, at, length)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

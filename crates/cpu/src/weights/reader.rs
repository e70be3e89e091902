//! A thread that reads streamed weights ahead of their use.
//!
//! It either advises the OS to bring them into its page cache, or reads them with direct I/O into a ring of buffers.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Mutex, PoisonError,
        mpsc::{self, Receiver, SyncSender},
    },
    thread::{self, JoinHandle},
};

use tokenmill_core::{Bytes, Result, error};

use crate::runtime::buffer::Buffer;

/// The buffers in a ring. One is in use while the others are filled.
pub(crate) const RING_BUFFERS: usize = 4;

/// The most requests that may be queued. Further advice is dropped, so its bytes are simply read when they are needed.
const BACKLOG: usize = 1024;

/// Without a ring, the OS is advised this many chunks in advance.
const ADVICE_CHUNKS: usize = 16;

/// The bytes of some rows of a linear layer, and of the same rows of its gate. A part that is not streamed is `None`.
pub(crate) type ReadChunk = [Option<Bytes>; 2];

/// The length of a buffer into which a chunk can be read with direct I/O.
pub(crate) fn buffer_len(chunk: &ReadChunk) -> usize {
    chunk.iter().flatten().map(Bytes::uncached_len).sum()
}

/// A buffer of the ring that holds a chunk.
pub(crate) struct FilledBuffer {
    buffer: Buffer<u8>,
    /// Where each part of the chunk is, if it could be read.
    parts: [Option<Range<usize>>; 2],
}

impl FilledBuffer {
    pub fn parts(&self) -> [Option<&[u8]>; 2] {
        self.parts.clone().map(|part| Some(&self.buffer[part?]))
    }

    fn fill(mut buffer: Buffer<u8>, chunk: ReadChunk) -> Self {
        let mut next = 0;
        let parts = chunk.map(|bytes| {
            let bytes = bytes?;
            let start = next;
            next += bytes.uncached_len();
            let offset = bytes.read_uncached(&mut buffer[start..next])?;
            Some(start + offset..start + offset + bytes.len())
        });
        Self { buffer, parts }
    }
}

enum Request {
    Advise(Bytes),
    Fill(Buffer<u8>, ReadChunk),
}

/// The handle of the reading thread.
pub(crate) struct Reader {
    /// `None` only while the reader is dropped.
    thread: Option<(SyncSender<Request>, JoinHandle<()>)>,
    filled: Mutex<Receiver<FilledBuffer>>,
    /// The chunks that have been requested and not yet received, in order.
    in_flight: VecDeque<usize>,
    /// The buffers of the ring that are free.
    idle: Vec<Buffer<u8>>,
    /// The first chunk that has not been requested.
    next_chunk: usize,
    has_ring: bool,
}

impl Reader {
    /// Starts the thread. It reads into a ring if there is a `buffer_len`, and otherwise only advises the OS.
    pub fn start(buffer_len: Option<usize>) -> Result<Self> {
        let idle = match buffer_len {
            Some(len) => (0..RING_BUFFERS).map(|_| Buffer::resident(len)).collect::<Result<_>>()?,
            None => Vec::new(),
        };
        let (request_sender, requests) = mpsc::sync_channel(BACKLOG);
        let (filled_sender, filled) = mpsc::sync_channel(RING_BUFFERS);
        let serve = move || {
            for request in requests {
                match request {
                    Request::Advise(bytes) => bytes.advise(),
                    Request::Fill(buffer, chunk) => drop(filled_sender.send(FilledBuffer::fill(buffer, chunk))),
                }
            }
        };
        let thread = thread::Builder::new()
            .name("tokenmill-read".into())
            .spawn(serve)
            .map_err(|cause| error!(Runtime, "cannot start the reader's thread: {cause}").public())?;
        Ok(Self {
            thread: Some((request_sender, thread)),
            filled: Mutex::new(filled),
            in_flight: VecDeque::with_capacity(RING_BUFFERS),
            idle,
            next_chunk: 0,
            has_ring: buffer_len.is_some(),
        })
    }

    /// Asks the OS to read some bytes into its page cache. The thread is not woken for bytes that are already there,
    /// since it would take a core from a worker for nothing.
    pub fn advise(&self, bytes: &Bytes) {
        if let Some((sender, _)) = &self.thread
            && !bytes.seems_cached()
        {
            let _ = sender.try_send(Request::Advise(bytes.clone()));
        }
    }

    /// Reads ahead from a chunk of the schedule, wrapping around into the next forward pass. With a ring, it waits for
    /// that chunk and returns its buffer, which must be [given back](Self::give_back).
    pub fn advance_to(&mut self, schedule: &[ReadChunk], chunk: usize) -> Option<FilledBuffer> {
        if !self.has_ring {
            self.advise_from(schedule, chunk);
            return None;
        }
        // A forward pass that needs no logits skips the end of the schedule.
        while self.in_flight.front().is_some_and(|&first| first != chunk) {
            let skipped = self.receive()?;
            self.give_back(skipped);
        }
        if self.in_flight.is_empty() {
            self.next_chunk = chunk;
        }
        while let Some(buffer) = self.idle.pop() {
            let (sender, _) = self.thread.as_ref()?;
            sender.send(Request::Fill(buffer, schedule[self.next_chunk].clone())).ok()?;
            self.in_flight.push_back(self.next_chunk);
            self.next_chunk = (self.next_chunk + 1) % schedule.len();
        }
        self.receive()
    }

    /// Advises the OS of `chunk` and those that follow it, except for any that an earlier call covered.
    fn advise_from(&mut self, schedule: &[ReadChunk], chunk: usize) {
        let len = schedule.len();
        let last = ADVICE_CHUNKS.min(len - 1);
        let covered = (self.next_chunk + len - chunk) % len;
        let first = if covered <= last { covered } else { 0 };
        for ahead in first..=last {
            for bytes in schedule[(chunk + ahead) % len].iter().flatten() {
                self.advise(bytes);
            }
        }
        self.next_chunk = (chunk + last + 1) % len;
    }

    fn receive(&mut self) -> Option<FilledBuffer> {
        self.in_flight.pop_front()?;
        self.filled.get_mut().unwrap_or_else(PoisonError::into_inner).recv().ok()
    }

    pub fn give_back(&mut self, filled: FilledBuffer) {
        self.idle.push(filled.buffer);
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

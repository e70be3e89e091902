//! A thread that fetches parts of files before they are needed: into the system's cache, or past it into a ring.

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

/// Advice beyond this much is dropped, which only means that its bytes are waited for.
const BACKLOG: usize = 1024;

/// Some rows of a map and of its gate, as far as those are streamed.
pub(crate) type ReadChunk = [Option<Bytes>; 2];

/// The buffer that it takes to read a chunk past the cache.
pub(crate) fn buffer_len(chunk: &ReadChunk) -> usize {
    chunk.iter().flatten().map(Bytes::uncached_len).sum()
}

/// A buffer of the ring, and where it has each part of its chunk, if that could be read.
pub(crate) struct FilledBuffer {
    buffer: Buffer<u8>,
    parts: [Option<Range<usize>>; 2],
}

impl FilledBuffer {
    pub fn parts(&self) -> [Option<&[u8]>; 2] {
        self.parts.clone().map(|part| Some(&self.buffer[part?]))
    }

    fn fill(mut buffer: Buffer<u8>, chunk: ReadChunk) -> Self {
        let mut next = 0;
        let parts = chunk.map(|bytes| {
            let (bytes, start) = (bytes?, next);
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

pub(crate) struct Reader {
    /// Taken when it is dropped.
    thread: Option<(SyncSender<Request>, JoinHandle<()>)>,
    filled_buffers: Mutex<Receiver<FilledBuffer>>,
    /// The numbers of the chunks that are on their way, and the buffers that are not.
    in_flight: VecDeque<usize>,
    idle: Vec<Buffer<u8>>,
    /// The first chunk that it has not been told of.
    next_chunk: usize,
    has_ring: bool,
}

impl Reader {
    /// It has a ring if its buffers have a length.
    pub fn start(buffer_len: Option<usize>) -> Result<Self> {
        let ((sender, requests), (filled, filled_buffers)) =
            (mpsc::sync_channel(BACKLOG), mpsc::sync_channel(RING_BUFFERS));
        let serve = move |request| match request {
            Request::Advise(bytes) => bytes.advise(),
            Request::Fill(buffer, chunk) => drop(filled.send(FilledBuffer::fill(buffer, chunk))),
        };
        let idle = buffer_len
            .iter()
            .flat_map(|&len| (0..RING_BUFFERS).map(move |_| Buffer::resident(len)))
            .collect::<Result<_>>()?;
        let thread =
            thread::Builder::new().name("tokenmill-read".into()).spawn(|| requests.into_iter().for_each(serve));
        let thread =
            Some((sender, thread.map_err(|cause| error!(Runtime, "cannot start the reader's thread: {cause}"))?));
        let (filled_buffers, in_flight, has_ring) =
            (filled_buffers.into(), VecDeque::with_capacity(RING_BUFFERS), buffer_len.is_some());
        Ok(Self { thread, filled_buffers, in_flight, idle, next_chunk: 0, has_ring })
    }

    /// It is left asleep for bytes that are cached, since it would take a core from a worker for nothing.
    pub fn advise(&self, bytes: &Bytes) {
        let thread = self.thread.as_ref().filter(|_| !bytes.seems_cached());
        thread.inspect(|(sender, _)| drop(sender.try_send(Request::Advise(bytes.clone()))));
    }

    /// Keeps it ahead of a chunk of the route, and on into the next step. With a ring, it waits for that chunk, which must be
    /// [given back](Self::give_back).
    pub fn advance_to(&mut self, schedule: &[ReadChunk], chunk: usize) -> Option<FilledBuffer> {
        /// How many chunks the system is asked for in advance.
        const LEAD: usize = 16;
        if !self.has_ring {
            let (lead, told) =
                (LEAD.min(schedule.len() - 1), (self.next_chunk + schedule.len() - chunk) % schedule.len());
            let ahead =
                (if told <= lead { told } else { 0 }..=lead).map(|ahead| &schedule[(chunk + ahead) % schedule.len()]);
            ahead.flatten().flatten().for_each(|bytes| self.advise(bytes));
            self.next_chunk = (chunk + lead + 1) % schedule.len();
            return None;
        }
        // A step that wants no logits skips the end of the route.
        while self.in_flight.front().is_some_and(|&first| first != chunk) {
            let skipped = self.receive()?;
            self.give_back(skipped);
        }
        self.next_chunk = if self.in_flight.is_empty() { chunk } else { self.next_chunk };
        while let Some(buffer) = self.idle.pop() {
            self.thread.as_ref()?.0.send(Request::Fill(buffer, schedule[self.next_chunk].clone())).ok()?;
            self.in_flight.push_back(self.next_chunk);
            self.next_chunk = (self.next_chunk + 1) % schedule.len();
        }
        self.receive()
    }

    fn receive(&mut self) -> Option<FilledBuffer> {
        self.in_flight.pop_front()?;
        self.filled_buffers.get_mut().unwrap_or_else(PoisonError::into_inner).recv().ok()
    }

    pub fn give_back(&mut self, load: FilledBuffer) {
        self.idle.push(load.buffer);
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

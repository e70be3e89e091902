//! The bytes of the paged keys and values. A page gets its memory when it is first used.
//!
//! For each cache and head, a page holds keys as `[element][position]` and values as `[position][element]`, so that the
//! lanes of both attention products are different outputs.

use half::{f16, slice::HalfFloatSliceExt};
use tokenmill_core::{Cache, PAGE_SIZE, Result, ensure};

use crate::buffer::Buffer;

/// Value rows are padded to the widest vector.
const PADDING: usize = 16;

/// Where one cache lies in every page.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub shape: Cache,
    start: usize,
}

impl Placement {
    pub fn padded_size(&self) -> usize {
        self.shape.head_size.next_multiple_of(PADDING)
    }

    fn head_len(&self) -> usize {
        PAGE_SIZE * (self.shape.head_size + self.padded_size())
    }

    fn head_start(&self, head: usize) -> usize {
        self.start + head * self.head_len()
    }
}

/// A page's memory and its address, through which threads write different heads at once.
struct Page {
    start: *mut u16,
    _memory: Buffer<u16>,
}

// SAFETY: the pointer is into the page's own memory, which is written only through `&mut Pages` or `Pages::store`.
unsafe impl Send for Page {}
// SAFETY: as above, and `store` makes its callers keep other threads away from the head that it writes.
unsafe impl Sync for Page {}

#[derive(Default)]
pub(crate) struct Pages {
    pages: Vec<Page>,
    page_len: usize,
}

impl Pages {
    /// Makes room in each page for another cache.
    pub fn place(&mut self, shape: Cache) -> Placement {
        assert!(self.pages.is_empty());
        let placement = Placement { shape, start: self.page_len };
        self.page_len = placement.head_start(shape.heads);
        placement
    }

    /// Makes sure that a page exists. Those before it get address space, but take no memory until they are written.
    pub fn reserve(&mut self, page: u32) -> Result<()> {
        while self.pages.len() <= page as usize {
            let mut memory = Buffer::dense(self.page_len)?;
            self.pages.push(Page { start: memory.as_mut_ptr(), _memory: memory });
        }
        Ok(())
    }

    pub fn copy(&mut self, from: u32, to: u32, limit: usize) -> Result<()> {
        ensure!((from.max(to) as usize) < limit, Runtime, "page {} is past the limit of {limit}", from.max(to));
        self.reserve(from.max(to))?;
        // SAFETY: both pages hold `page_len` items, and `&mut self` keeps out any other access.
        unsafe { self.pages[from as usize].start.copy_to(self.pages[to as usize].start, self.page_len) };
        Ok(())
    }

    fn address(&self, placement: &Placement, page: u32, head: usize) -> *mut u16 {
        assert!(placement.head_start(head + 1) <= self.page_len);
        self.pages[page as usize].start.wrapping_add(placement.head_start(head))
    }

    /// Writes one head's key and value at a position of the sequence that lives in `table`.
    ///
    /// # Safety
    /// No other thread may be reading or writing this head of this cache.
    pub unsafe fn store(
        &self,
        placement: &Placement,
        table: &[u32],
        head: usize,
        position: usize,
        [key, value]: [&[f32]; 2],
    ) {
        let start = self.address(placement, table[position / PAGE_SIZE], head);
        // SAFETY: the head lies inside the page, as `address` checks, the caller has it to itself, and f16 is a u16.
        let memory = unsafe { std::slice::from_raw_parts_mut(start.cast::<f16>(), placement.head_len()) };
        let (keys, values) = memory.split_at_mut(PAGE_SIZE * key.len());
        let offset = position % PAGE_SIZE;
        // The value's place serves to convert the key first.
        let row = &mut values[offset * placement.padded_size()..][..key.len()];
        row.convert_from_f32_slice(key);
        keys.as_chunks_mut::<PAGE_SIZE>().0.iter_mut().zip(&*row).for_each(|(keys, &element)| keys[offset] = element);
        row.convert_from_f32_slice(value);
    }

    pub fn head<'a>(&'a self, placement: &'a Placement, table: &'a [u32], head: usize) -> Head<'a> {
        Head { pages: self, placement, table, head }
    }
}

/// One head of one cache, for one sequence. Pages are counted from the start of the sequence.
pub(crate) struct Head<'a> {
    pages: &'a Pages,
    placement: &'a Placement,
    table: &'a [u32],
    head: usize,
}

impl Head<'_> {
    pub fn size(&self) -> usize {
        self.placement.shape.head_size
    }

    pub fn padded_size(&self) -> usize {
        self.placement.padded_size()
    }

    fn keys_and_values(&self, page: usize) -> (&[u8], &[u8]) {
        let start = self.pages.address(self.placement, self.table[page], self.head);
        // SAFETY: the head lies inside the page, as `address` checks, and `store` may not run on it while it is read.
        let bytes = unsafe { std::slice::from_raw_parts(start.cast(), 2 * self.placement.head_len()) };
        bytes.split_at(2 * PAGE_SIZE * self.size())
    }

    pub fn keys(&self, page: usize) -> &[u8] {
        self.keys_and_values(page).0
    }

    pub fn keys_if_present(&self, page: usize) -> Option<&[u8]> {
        (page < self.table.len()).then(|| self.keys(page))
    }

    pub fn values(&self, page: usize) -> &[u8] {
        self.keys_and_values(page).1
    }
}

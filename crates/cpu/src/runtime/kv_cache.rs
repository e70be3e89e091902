//! The memory of the paged KV cache, and of the slots that hold recurrent state.
//!
//! A page is what vLLM calls a KV block: [`PAGE_SIZE`] positions of every layer and KV head. The engine decides which
//! pages a sequence has, and lists them in its block table. A page gets its memory when it is first used.
//!
//! Within a page, each head has its keys, its values, and then their scales, laid out as [`KvPage`] describes. A latent
//! cache has no values. A slot is a page too, which holds floats, or all the encoder's keys and values for cross-attention.

use std::ops::Range;

use tokenmill_core::{KvCacheShape, PAGE_SIZE, PageOffset, Result, ensure};

use super::buffer::Buffer;
use crate::kernels::KvPage;

/// Heads are padded to the widest vector.
const PADDING: usize = 16;

/// Pages are mapped in slabs of up to 64 MiB, because the ends of a mapping do not get huge pages. Under
/// AddressSanitizer, each page is an allocation of its own, so that a read past its end is seen.
const SLAB_WORDS: usize = if cfg!(sanitized) { 1 } else { 16 << 20 };

/// Where one layer's KV cache lies in every page.
#[derive(Clone, Copy)]
pub(crate) struct KvPlacement {
    pub shape: KvCacheShape,
    /// In 32-bit words.
    start: usize,
}

impl KvPlacement {
    pub fn padded_size(&self) -> usize {
        self.shape.head_size.next_multiple_of(PADDING)
    }

    /// For a latent cache, the elements of a key that attention sums as its value. They are whole blocks of the
    /// Hadamard transform, which a Q8 cache has to undo.
    pub fn padded_latent_size(&self) -> Option<usize> {
        Some(self.shape.latent_size?.next_multiple_of(1 << self.padded_size().trailing_zeros()))
    }

    /// The bytes of one head's keys in a page.
    fn key_bytes(&self) -> usize {
        PAGE_SIZE * self.padded_size() * self.shape.element_bytes()
    }

    /// The 32-bit words of one head's keys and values in a page.
    fn scales_start(&self) -> usize {
        if self.shape.latent_size.is_some() { self.key_bytes() / 4 } else { self.key_bytes() / 2 }
    }

    /// The 32-bit words of one head in a page: keys, values and scales.
    pub fn head_len(&self) -> usize {
        self.scales_start() + 2 * PAGE_SIZE
    }

    /// Divides the bytes of one head in a page into their parts.
    pub fn kv_page<'a>(&self, head: &'a [u8]) -> KvPage<'a> {
        let (vectors, scales) = head.split_at(4 * self.scales_start());
        let keys = &vectors[..self.key_bytes()];
        let values = &vectors[vectors.len() - self.key_bytes()..];
        KvPage { keys, values, scales: bytemuck::from_bytes(scales) }
    }

    /// Copies the token at offset `from` of one head in a page to offset `to` of another such head.
    pub fn copy_token(&self, source: &[u8], from: usize, target: &mut [u8], to: usize) {
        assert!(source.len() == 4 * self.head_len() && target.len() == source.len());
        // SAFETY: both hold a head, as asserted, and `target` is borrowed mutably.
        unsafe { self.copy_token_at(source.as_ptr(), from, target.as_mut_ptr(), to) };
    }

    /// # Safety
    /// Both pointers must be to a head of this layer, which no other thread is writing. They may be equal.
    unsafe fn copy_token_at(&self, source: *const u8, from: usize, target: *mut u8, to: usize) {
        assert!(from < PAGE_SIZE && to < PAGE_SIZE);
        let size = self.padded_size();
        let has_values = self.shape.latent_size.is_none();
        // SAFETY: a head has keys and values of that size, and then two runs of scales. Bytes need no alignment.
        unsafe {
            if self.shape.is_q8 {
                copy_pairs::<[u8; 1]>(source.cast(), from, target.cast(), to, size, has_values);
            } else {
                copy_pairs::<[u8; 2]>(source.cast(), from, target.cast(), to, size, has_values);
            }
            for scales in [self.scales_start(), self.scales_start() + PAGE_SIZE] {
                let scale = source.cast::<[u8; 4]>().add(scales + from).read();
                target.cast::<[u8; 4]>().add(scales + to).write(scale);
            }
        }
    }

    /// A cross-attention cache has all its pages in one slot, head after head.
    fn pages_per_head(&self) -> usize {
        self.shape.encoder_rows.map_or(1, |len| len.div_ceil(PAGE_SIZE))
    }

    fn head_start(&self, head: usize) -> usize {
        self.start + head * self.pages_per_head() * self.head_len()
    }
}

/// One head's key or value as integers, padded as the cache pads it.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedHead<'a> {
    pub elements: &'a [i16],
    pub scale: f32,
}

/// The address of a page, through which threads write different heads at once.
struct Page {
    start: *mut u32,
}

// SAFETY: the pointer is into a slab of the `PagedCache` that owns it, which is written only through `&mut PagedCache`,
// `PagedCache::store` or `PagedCache::floats_shared`.
unsafe impl Send for Page {}
// SAFETY: as above, and callers of the last two promise that no other thread uses what they write.
unsafe impl Sync for Page {}

/// All the pages of one [`CacheKind`](tokenmill_core::CacheKind).
#[derive(Default)]
pub(crate) struct PagedCache {
    pages: Vec<Page>,
    slabs: Vec<Buffer<u32>>,
    /// In 32-bit words.
    page_len: usize,
    /// The KV caches that are in each page.
    placements: Vec<KvPlacement>,
}

impl PagedCache {
    /// Makes room in each page for another layer's KV cache.
    pub fn place(&mut self, shape: KvCacheShape) -> KvPlacement {
        assert!(self.pages.is_empty());
        let placement = KvPlacement { shape, start: self.page_len };
        self.page_len = placement.head_start(shape.heads);
        self.placements.push(placement);
        placement
    }

    /// Makes room in each page for `len` floats of recurrent state or of an indexer's keys, aligned to a cache line.
    pub fn place_floats(&mut self, len: usize) -> Range<usize> {
        assert!(self.pages.is_empty());
        let start = self.page_len;
        self.page_len += len.next_multiple_of(PADDING);
        start..start + len
    }

    pub fn page_bytes(&self) -> usize {
        4 * self.page_len
    }

    fn floats_at(&self, page: u32, place: Range<usize>) -> *mut [f32] {
        assert!(place.start <= place.end && place.end <= self.page_len);
        std::ptr::slice_from_raw_parts_mut(
            self.pages[page as usize].start.wrapping_add(place.start).cast(),
            place.len(),
        )
    }

    pub fn floats(&self, page: u32, place: Range<usize>) -> &[f32] {
        // SAFETY: they lie inside the page, any bits are a float, and `floats_shared` may not be used on them
        // meanwhile.
        unsafe { &*self.floats_at(page, place) }
    }

    pub fn floats_mut(&mut self, page: u32, place: Range<usize>) -> &mut [f32] {
        // SAFETY: `&mut self` keeps out any other access.
        unsafe { self.floats_shared(page, place) }
    }

    /// # Safety
    /// Nothing else may be using these floats of this page while the result is.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn floats_shared(&self, page: u32, place: Range<usize>) -> &mut [f32] {
        // SAFETY: they lie inside the page, any bits are a float, and the caller has them to itself.
        unsafe { &mut *self.floats_at(page, place) }
    }

    /// Makes sure that a page exists. Its neighbours get address space, but take no memory until they are written.
    pub fn reserve(&mut self, page: u32) -> Result<()> {
        while self.pages.len() <= page as usize {
            let count = (SLAB_WORDS / self.page_len.max(1)).clamp(1, 64);
            let mut slab = Buffer::<u32>::dense(count * self.page_len)?;
            let start = slab.as_mut_ptr();
            self.pages.extend((0..count).map(|page| Page { start: start.wrapping_add(page * self.page_len) }));
            self.slabs.push(slab);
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

    /// Copies one token's keys and values, in every layer and head.
    pub fn move_token(&mut self, from: PageOffset, to: PageOffset) -> Result<()> {
        for PageOffset { page, offset } in [from, to] {
            ensure!((page as usize) < self.pages.len() && offset < PAGE_SIZE, Runtime, "page {page} was never written");
        }
        for placement in &self.placements {
            for head in 0..placement.shape.heads {
                let [source, target] = [from, to].map(|place| self.address(placement, &[place.page], 0, head));
                // SAFETY: both heads lie inside their pages, as `address` checks, and `&mut self` keeps out any other
                // access.
                unsafe { placement.copy_token_at(source.cast(), from.offset, target.cast(), to.offset) };
            }
        }
        Ok(())
    }

    pub fn save(&self, page: u32, bytes: &mut Vec<u8>) -> Result<()> {
        ensure!((page as usize) < self.pages.len(), Runtime, "page {page} was never written");
        let start = self.pages[page as usize].start;
        // SAFETY: the page holds `page_len` words. They are written only during a step, which borrows the segment
        // mutably.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start.cast(), self.page_bytes()) });
        Ok(())
    }

    /// Fills a page from the start of `bytes`, and returns the rest.
    pub fn load<'a>(&mut self, page: u32, bytes: &'a [u8], limit: usize) -> Result<&'a [u8]> {
        let len = self.page_bytes();
        ensure!((page as usize) < limit && bytes.len() >= len, Runtime, "stored bytes do not fit page {page}");
        self.reserve(page)?;
        // SAFETY: both hold `len` bytes, any of which are valid words, and `&mut self` keeps out any other access.
        unsafe { bytes.as_ptr().copy_to(self.pages[page as usize].start.cast(), len) };
        Ok(&bytes[len..])
    }

    /// Translates a sequence's page number through its block table, and returns the address of one head in that page.
    fn address(&self, placement: &KvPlacement, block_table: &[u32], page: usize, head: usize) -> *mut u32 {
        let (page, within) =
            if placement.shape.encoder_rows.is_some() { (block_table[0], page) } else { (block_table[page], 0) };
        assert!(placement.head_start(head + 1) <= self.page_len && within < placement.pages_per_head());
        self.pages[page as usize].start.wrapping_add(placement.head_start(head) + within * placement.head_len())
    }

    /// Writes one head's padded key and value at a position of the sequence that owns `block_table`.
    ///
    /// # Safety
    /// No other thread may be reading this head of the page, or writing this position or the other one of its pair.
    pub unsafe fn store(
        &self,
        placement: &KvPlacement,
        block_table: &[u32],
        head: usize,
        position: usize,
        key: QuantizedHead,
        value: QuantizedHead,
    ) {
        let start = self.address(placement, block_table, position / PAGE_SIZE, head);
        let size = placement.padded_size();
        assert!(key.elements.len() == size && value.elements.len() == size);
        let offset = position % PAGE_SIZE;
        let stored_value = if placement.shape.latent_size.is_some() { &[] } else { value.elements };
        // SAFETY: the head lies inside the page, as `address` checks, and the caller has this pair of positions to
        // itself.
        unsafe {
            if placement.shape.is_q8 {
                store_pairs(start.cast(), offset, key.elements, stored_value, |element| element as i8);
            } else {
                store_pairs(start.cast(), offset, key.elements, stored_value, |element| element);
            }
        }
        // A value's scale must stay finite, because it is multiplied by zero at masked positions. So a value that is
        // not finite makes its key NaN instead, whose score the mask does remove.
        let (key_scale, value_scale) = if value.scale.is_finite() { (key.scale, value.scale) } else { (f32::NAN, 0.0) };
        // SAFETY: as above. The scales follow the keys and the values.
        unsafe {
            let scales = start.add(placement.scales_start());
            scales.add(offset).write(key_scale.to_bits());
            scales.add(PAGE_SIZE + offset).write(value_scale.to_bits());
        }
    }

    /// Looks up one head's part of a page. `page` counts from the start of the sequence that owns `block_table`.
    pub fn kv_page(&self, placement: &KvPlacement, block_table: &[u32], page: usize, head: usize) -> KvPage<'_> {
        placement.kv_page(self.head_bytes(placement, block_table, page, head))
    }

    /// The same as bytes.
    pub fn head_bytes(&self, placement: &KvPlacement, block_table: &[u32], page: usize, head: usize) -> &[u8] {
        let start = self.address(placement, block_table, page, head);
        // SAFETY: the head lies inside the page, as `address` checks, and `store` may not run on it while it is read.
        unsafe { std::slice::from_raw_parts(start.cast(), 4 * placement.head_len()) }
    }
}

/// Copies the key and any value at position `from` of one head to position `to` of another, in the layout of [`KvPage`].
///
/// # Safety
/// Both pointers must be to the keys and values of a head of `size` elements, which no other thread is writing. Both
/// positions must be within a page.
unsafe fn copy_pairs<T>(
    source: *const [T; 2],
    from: usize,
    target: *mut [T; 2],
    to: usize,
    size: usize,
    has_values: bool,
) {
    for row in (0..size / 2).map(|pair| pair * PAGE_SIZE) {
        // SAFETY: the keys have a row of `PAGE_SIZE` positions for each pair of elements.
        unsafe { target.add(row + to).write(source.add(row + from).read()) };
    }
    let value_at =
        |position: usize, element: usize| 2 * ((PAGE_SIZE / 2 + position / 2) * size + element) + position % 2;
    for element in 0..if has_values { size } else { 0 } {
        // SAFETY: the values follow the keys, and have a row of `size` pairs for each pair of positions.
        unsafe {
            target.cast::<T>().add(value_at(to, element)).write(source.cast::<T>().add(value_at(from, element)).read())
        };
    }
}

/// Writes a key and a value at position `offset` of a page, in the layout of [`KvPage`]. The value may be empty.
///
/// # Safety
/// `head` must point to the keys and values of a head as long as `key` and `value`. No other thread may be using this
/// position or the other one of its pair.
unsafe fn store_pairs<T>(head: *mut [T; 2], offset: usize, key: &[i16], value: &[i16], convert: impl Fn(i16) -> T) {
    for (index, pair) in key.as_chunks::<2>().0.iter().enumerate() {
        // SAFETY: the keys have a row of `PAGE_SIZE` positions for each pair of elements.
        unsafe { head.add(index * PAGE_SIZE + offset).write(pair.map(&convert)) };
    }
    let size = value.len();
    // SAFETY: the values follow the keys, and have a row of `size` elements for each pair of positions.
    let row = unsafe { std::slice::from_raw_parts_mut(head.add((PAGE_SIZE / 2 + offset / 2) * size), size) };
    for (pair, &element) in row.iter_mut().zip(value) {
        pair[offset % 2] = convert(element);
    }
}

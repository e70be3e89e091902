//! Intel AMX: the six instructions that the 8-bit GEMM uses, on the CPU and in a model for tests.
//!
//! AMX has eight tile registers of up to 16 rows of 64 bytes. The compiler never uses them, so they keep their
//! contents from one instruction to the next.

use std::cell::RefCell;

/// The operand of `ldtilecfg`: the shape of each tile register.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct TileConfig {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

#[derive(Clone, Copy)]
pub(crate) struct TileShape {
    pub rows: usize,
    pub row_bytes: usize,
}

impl TileConfig {
    pub fn new(shapes: [TileShape; 8]) -> Self {
        let mut config = Self { palette: 1, reserved: [0; 15], row_bytes: [0; 16], rows: [0; 16] };
        for (tile, shape) in shapes.into_iter().enumerate() {
            assert!((1..=16).contains(&shape.rows) && (1..=64).contains(&shape.row_bytes));
            config.row_bytes[tile] = shape.row_bytes as u16;
            config.rows[tile] = shape.rows as u8;
        }
        config
    }

    fn shape(&self, tile: usize) -> TileShape {
        TileShape { rows: self.rows[tile].into(), row_bytes: self.row_bytes[tile].into() }
    }
}

/// The AMX instructions. Holding a value proves that this process may use them. Const parameters name tile registers.
///
/// The unsafe methods need the tiles to be configured. A pointer must have all the rows of its tile, `stride` apart.
pub(crate) trait Amx: Copy {
    /// `ldtilecfg`.
    fn configure(self, config: &TileConfig);
    /// `tileloadd`.
    unsafe fn load<const TILE: usize>(self, from: *const u8, stride: usize);
    /// `tilestored`.
    unsafe fn store<const TILE: usize>(self, to: *mut u8, stride: usize);
    /// `tilezero`.
    unsafe fn zero<const TILE: usize>(self);
    /// `tdpbsud`: `C += A × B`, with signed bytes in `A` and unsigned ones in `B`. Each row of `B` holds four consecutive
    /// bytes for each column of `C`. The three tiles must differ, and their shapes must fit.
    unsafe fn dot<const C: usize, const A: usize, const B: usize>(self);
    /// `tilerelease`, which spares the system from saving the tiles when it switches threads.
    fn release(self);
}

#[cfg(target_arch = "x86_64")]
pub(crate) use hardware::HardwareAmx;

#[cfg(target_arch = "x86_64")]
mod hardware {
    use std::arch::{asm, x86_64::__cpuid_count};

    use super::{Amx, TileConfig};

    /// `asm!` for an instruction that changes tile registers.
    macro_rules! tile_asm {
        ($($argument:tt)+) => {
            asm!(
                $($argument)+,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack, preserves_flags),
            )
        };
    }

    #[derive(Clone, Copy)]
    pub(crate) struct HardwareAmx(());

    impl HardwareAmx {
        pub fn detect() -> Option<Self> {
            const TILE_AND_INT8: u32 = 0b11 << 24;
            // A CPU with AVX2 has leaf 7.
            let is_present =
                is_x86_feature_detected!("avx2") && __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
            (is_present && request_permission()).then_some(Self(()))
        }
    }

    /// Linux keeps the tiles disabled until a process asks for them.
    #[cfg(target_os = "linux")]
    fn request_permission() -> bool {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: this request takes no pointer.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }

    #[cfg(not(target_os = "linux"))]
    fn request_permission() -> bool {
        false
    }

    impl Amx for HardwareAmx {
        #[inline(always)]
        fn configure(self, config: &TileConfig) {
            // SAFETY: `self` proves that the instruction may be used, and `TileConfig::new` allows only valid shapes.
            unsafe { tile_asm!("ldtilecfg [{}]", in(reg) config, options(readonly)) }
        }

        #[inline(always)]
        unsafe fn load<const TILE: usize>(self, from: *const u8, stride: usize) {
            // SAFETY: the caller vouches for the tile and the pointer.
            unsafe {
                tile_asm!("tileloadd tmm{}, [{} + {} * 1]", const TILE, in(reg) from, in(reg) stride, options(readonly))
            }
        }

        #[inline(always)]
        unsafe fn store<const TILE: usize>(self, to: *mut u8, stride: usize) {
            // SAFETY: the caller vouches for the tile and the pointer.
            unsafe {
                asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const TILE, options(nostack, preserves_flags))
            }
        }

        #[inline(always)]
        unsafe fn zero<const TILE: usize>(self) {
            // SAFETY: the caller vouches for the tile.
            unsafe { tile_asm!("tilezero tmm{}", const TILE, options(nomem)) }
        }

        #[inline(always)]
        unsafe fn dot<const C: usize, const A: usize, const B: usize>(self) {
            // SAFETY: the caller vouches for the tiles.
            unsafe { tile_asm!("tdpbsud tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nomem)) }
        }

        #[inline(always)]
        fn release(self) {
            // SAFETY: `self` proves that the instruction may be used.
            unsafe { tile_asm!("tilerelease", options(nomem)) }
        }
    }
}

/// The instructions as Intel's manual defines them, so that any machine can test the kernel. It panics where the CPU
/// would fault.
#[derive(Clone, Copy)]
pub(crate) struct AmxModel;

struct Registers {
    config: TileConfig,
    tiles: [[[u8; 64]; 16]; 8],
}

thread_local! {
    static REGISTERS: RefCell<Option<Box<Registers>>> = const { RefCell::new(None) };
}

fn with_registers(instruction: impl FnOnce(&mut Registers)) {
    REGISTERS.with_borrow_mut(|registers| instruction(registers.as_mut().expect("the tiles are configured")));
}

impl Amx for AmxModel {
    fn configure(self, config: &TileConfig) {
        REGISTERS.set(Some(Box::new(Registers { config: *config, tiles: [[[0; 64]; 16]; 8] })));
    }

    unsafe fn load<const TILE: usize>(self, from: *const u8, stride: usize) {
        with_registers(|Registers { config, tiles }| {
            let shape = config.shape(TILE);
            assert!(shape.row_bytes.is_multiple_of(4));
            for (index, row) in tiles[TILE][..shape.rows].iter_mut().enumerate() {
                // SAFETY: the caller vouches for every row of the tile, and a row has at most 64 bytes.
                unsafe { from.add(index * stride).copy_to_nonoverlapping(row.as_mut_ptr(), shape.row_bytes) };
            }
        });
    }

    unsafe fn store<const TILE: usize>(self, to: *mut u8, stride: usize) {
        with_registers(|Registers { config, tiles }| {
            let shape = config.shape(TILE);
            assert!(shape.row_bytes.is_multiple_of(4));
            for (index, row) in tiles[TILE][..shape.rows].iter().enumerate() {
                // SAFETY: as in `load`.
                unsafe { to.add(index * stride).copy_from_nonoverlapping(row.as_ptr(), shape.row_bytes) };
            }
        });
    }

    unsafe fn zero<const TILE: usize>(self) {
        with_registers(|registers| registers.tiles[TILE] = [[0; 64]; 16]);
    }

    unsafe fn dot<const C: usize, const A: usize, const B: usize>(self) {
        with_registers(|Registers { config, tiles }| {
            let [sums, left, right] = tiles.get_disjoint_mut([C, A, B]).expect("the tiles differ");
            let [c, a, b] = [C, A, B].map(|tile| config.shape(tile));
            assert!(c.rows == a.rows && a.row_bytes == 4 * b.rows && c.row_bytes == b.row_bytes);
            for (sums, left) in sums[..c.rows].iter_mut().zip(left) {
                for (left, right) in left.as_chunks::<4>().0.iter().zip(&right[..b.rows]) {
                    for (sum, right) in sums[..c.row_bytes].as_chunks_mut().0.iter_mut().zip(right.as_chunks::<4>().0) {
                        let products = (0..4).map(|byte| i32::from(left[byte] as i8) * i32::from(right[byte]));
                        *sum = products.fold(i32::from_le_bytes(*sum), i32::wrapping_add).to_le_bytes();
                    }
                }
            }
        });
    }

    fn release(self) {
        REGISTERS.set(None);
    }
}

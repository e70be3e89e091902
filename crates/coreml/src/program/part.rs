//! One Core ML model on disk: a package, a compiled model, or a zip archive of either.

use std::{
    collections::HashMap,
    io::{Cursor, Read},
    path::{Path, PathBuf},
};

use tokenmill_core::{Bytes, Error, ErrorKind, MappedFile, Result, ensure, error};
use tokenmill_models::{decode_text, parse_object, recognize, safe_join, stays_inside};
use zip::ZipArchive;

use super::{Function, Scalar, blob, proto, text};

const TEXT: &str = "model.mil";
const MANIFEST: &str = "Manifest.json";

/// The largest graph, without its weight files. Those that are published have a few MiB.
const MAX_GRAPH_BYTES: usize = 256 << 20;

/// The largest manifest, as for any text file.
const MAX_MANIFEST_BYTES: usize = 128 << 20;

/// An archive may expand to this many times its size. Weights hardly shrink, and graphs to about a twentieth.
const MAX_EXPANSION: u64 = 200;

const REMEDY: &str = "download or convert it again";

pub(crate) struct Part {
    pub path: PathBuf,
    pub functions: Vec<Function>,
    /// The weight files that the functions read from.
    pub files: Vec<MappedFile>,
    /// Whether Core ML can load it as it is, or must compile it first.
    #[cfg_attr(not(target_os = "macos"), allow(dead_code))]
    pub is_compiled: bool,
    /// For an archive, the folder within it that is the model.
    #[cfg_attr(not(target_os = "macos"), allow(dead_code))]
    pub root: Option<String>,
}

struct Container<'a> {
    path: &'a Path,
    archive: Option<(ZipArchive<Cursor<Mapped>>, String)>,
}

struct Mapped(Bytes);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<'a> Container<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self { path, archive: None });
        }
        let file = Bytes::map(path)?;
        let shown = path.display();
        let foreign = "is neither the folder of a Core ML model nor a zip archive of one";
        ensure!(file.starts_with(b"PK"), Model, "{shown} {}", recognize(&file).unwrap_or(foreign));
        let limit = MAX_EXPANSION.saturating_mul(file.len() as u64);
        let mut size = 0u64;
        let damaged = |cause| error!(Model, "{shown} is truncated or damaged ({cause}); {REMEDY}");
        let mut archive = ZipArchive::new(Cursor::new(Mapped(file))).map_err(damaged)?;
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index).map_err(damaged)?;
            // Core ML itself is given the archive unpacked, links included.
            ensure!(!entry.is_symlink(), Model, "{shown} holds a link, which could leave the bundle; {REMEDY}");
            size = size.saturating_add(entry.size());
        }
        ensure!(size <= limit, Model, "{shown} would expand to over {MAX_EXPANSION} times its size; unzip it yourself");
        let names = Vec::from_iter(archive.file_names().flatten().map(String::from));
        if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
            return Err(error!(Model, "{shown} holds {name:?}, which leaves the bundle; {REMEDY}"));
        }
        // The model's folder is the shallowest with one of these files. Deeper ones are a pipeline's stages.
        let roots = names
            .iter()
            .filter_map(|name| [TEXT, MANIFEST, "coremldata.bin"].iter().find_map(|mark| name.strip_suffix(mark)));
        let root = roots.filter(|root| root.is_empty() || root.ends_with('/')).min_by_key(|root| root.len());
        Ok(Self { path, archive: Some((archive, root.unwrap_or_default().to_owned())) })
    }

    fn has(&self, name: &str) -> bool {
        match &self.archive {
            Some((archive, root)) => archive.index_for_name(&format!("{root}{name}")).is_some(),
            None => self.path.join(name).exists(),
        }
    }

    fn read(&mut self, name: &str) -> Result<Bytes> {
        let path = self.path.join(name);
        ensure!(self.has(name), Model, "{} is missing; {REMEDY}", path.display());
        let damaged =
            |cause: &dyn std::fmt::Display| error!(Model, "{} cannot be unzipped ({cause}); {REMEDY}", path.display());
        let bytes = match &mut self.archive {
            None => Bytes::map(&safe_join(self.path, name)?)?,
            Some((archive, root)) => {
                let mut entry = archive.by_name(&format!("{root}{name}")).map_err(|cause| damaged(&cause))?;
                let mut bytes =
                    bytemuck::try_zeroed_vec(entry.size() as usize).map_err(|()| damaged(&"out of memory"))?;
                // The checksum is compared when a read finds the end.
                entry.read_exact(&mut bytes).and_then(|()| entry.read(&mut [0])).map_err(|cause| damaged(&cause))?;
                bytes.into()
            }
        };
        recognize(&bytes).map_or(Ok(bytes), |problem| Err(error!(Model, "{} {problem}", path.display())))
    }

    /// The name of a package's graph.
    fn root_model(&mut self) -> Result<String> {
        let bytes = self.read(MANIFEST)?;
        let path = self.path.join(MANIFEST);
        ensure!(
            bytes.len() <= MAX_MANIFEST_BYTES,
            Model,
            "{} is over the limit of 128 MiB for a text file",
            path.display()
        );
        let manifest = parse_object(&decode_text(&bytes).unwrap_or_default());
        let manifest = manifest.map_err(|problem| error!(Model, "{} {problem}; {REMEDY}", path.display()))?;
        let name =
            manifest["rootModelIdentifier"].as_str().and_then(|id| manifest["itemInfoEntries"][id]["path"].as_str());
        let name = name.ok_or_else(|| error!(Model, "{} names no root model; {REMEDY}", path.display()))?;
        ensure!(stays_inside(name), Model, "{} names {name:?}, which leaves the bundle; {REMEDY}", path.display());
        Ok(format!("Data/{name}"))
    }
}

impl Part {
    /// Reads the graph, and checks every reference to a weight file. The weights are mapped, unless they are zipped.
    pub fn open(path: &Path) -> Result<Self> {
        let mut container = Container::open(path)?;
        let other_kind = || {
            let kind = "is not an ML Program, but a pipeline, a neural network or another kind of Core ML model";
            error!(Model, "{} {kind}; use a bundle that ANEMLL converted", path.display())
        };
        let is_compiled = container.has(TEXT);
        if !is_compiled && !container.has(MANIFEST) {
            let lacking = error!(Model, "{} has neither {TEXT} nor {MANIFEST}; {REMEDY}", path.display());
            let is_whole = container.has("coremldata.bin") && !container.has("weights/weight.bin");
            return Err(if is_whole { error!(Model, "it has no {TEXT}, so {}", other_kind()) } else { lacking });
        }
        let name = if is_compiled { TEXT.to_owned() } else { container.root_model()? };
        let graph = container.read(&name)?;
        let shown = path.join(&name);
        ensure!(graph.len() <= MAX_GRAPH_BYTES, Model, "{} is over the limit of 256 MiB for a graph", shown.display());

        let folder = &name[..name.rfind('/').map_or(0, |end| end + 1)];
        let mut files = HashMap::new();
        // An error in a weight file is kept aside, so that it is reported for that file instead of the graph.
        let mut weight_error = None;
        let mut blobs = |file: &str, offset: u64, scalar: Scalar| {
            let relative = file.strip_prefix("@model_path/").unwrap_or(file);
            ensure!(stays_inside(relative), Model, "the weight file {file:?} leaves the bundle");
            let name = format!("{folder}{relative}");
            let file = files.entry(name.clone()).or_insert_with(|| container.read(&name)).clone();
            let in_file = |cause| error!(Model, "{} {cause}; {REMEDY}", path.join(&name).display());
            file.and_then(|file| blob::read(&file, offset, scalar).map_err(in_file))
                .inspect_err(|error| weight_error = Some(error.clone()))
        };
        let functions =
            if is_compiled { text::parse(&graph, &mut blobs).map(Some) } else { proto::parse(&graph, &mut blobs) };
        let in_graph = |cause| Error::new(ErrorKind::Model, format!("{cause}; {REMEDY}")).in_file(&shown);
        let functions =
            functions.map_err(|cause| weight_error.unwrap_or_else(|| in_graph(cause)))?.ok_or_else(other_kind)?;
        // Reading each record's header has made much of the file resident.
        files.values().flatten().for_each(Bytes::release);
        let files = files.values().flatten().filter_map(Bytes::file).collect();
        Ok(Self { path: path.to_owned(), functions, files, is_compiled, root: container.archive.map(|(_, root)| root) })
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Write};

    use zip::{ZipWriter, write::SimpleFileOptions};

    use super::*;

    /// Opens an archive with an empty program and whatever `add` writes. Returns the error, or an empty string.
    fn open_error(add: impl FnOnce(&mut ZipWriter<File>, SimpleFileOptions)) -> String {
        let folder = tempfile::tempdir().unwrap();
        let options = SimpleFileOptions::default();
        let path = folder.path().join("part.zip");
        let mut archive = ZipWriter::new(File::create(&path).unwrap());
        archive.start_file(TEXT, options).unwrap();
        archive.write_all(b"program(1.3) {}").unwrap();
        add(&mut archive, options);
        archive.finish().unwrap();
        Part::open(&path).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn an_archive_stays_within_its_folder_and_its_size() {
        assert_eq!(open_error(|archive, options| archive.start_file("notes", options).unwrap()), "");
        let traversal = open_error(|archive, options| archive.start_file("../notes", options).unwrap());
        assert!(traversal.contains("leaves the bundle"), "{traversal}");
        let symlink = open_error(|archive, options| archive.add_symlink("weights", "..", options).unwrap());
        assert!(symlink.contains("a link"), "{symlink}");
        let bomb = open_error(|archive, options| {
            archive.start_file("zeros", options).unwrap();
            archive.write_all(&vec![0; 1 << 20]).unwrap();
        });
        assert!(bomb.contains("200 times"), "{bomb}");
    }

    #[test]
    fn a_huge_manifest_is_not_copied() {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join(MANIFEST)).unwrap().set_len((128 << 20) + 1).unwrap();
        let message = Part::open(folder.path()).err().unwrap().to_string();
        assert!(message.contains("over the limit of 128 MiB"), "{message}");
    }
}

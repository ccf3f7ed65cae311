//! Reads files and directories, and splits them into documents. Only one document is in memory at a
//! time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::rules::document;
use super::rules::set::{DocumentError, Manifests, is_kustomization};
use crate::k8s::digest::{compute_digest, compute_json_digest};

/// The file extensions that kubectl reads from a directory.
const MANIFEST_EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];

/// The path `-` is standard input. `namespace` is the default for objects without
/// `metadata.namespace`.
pub fn read_manifests(paths: &[PathBuf], is_recursive: bool, namespace: &str) -> Result<Manifests> {
    let mut manifests = Manifests::default();
    for path in paths {
        let files = if path.is_dir() {
            list_manifest_files(path, is_recursive)?
        } else {
            vec![path.clone()]
        };
        for file in files {
            let name = file.display();
            let input: Box<dyn Read> = if file == Path::new("-") {
                Box::new(io::stdin())
            } else {
                Box::new(File::open(&file).with_context(|| format!("cannot read {name}"))?)
            };
            add_file(&mut manifests, &name.to_string(), input, namespace)
                .with_context(|| format!("cannot use {name}"))?;
        }
    }
    Ok(manifests)
}

/// Like kubectl, ends a document at each line that starts with `---`, regardless of the YAML
/// grammar. A document that cannot be interpreted is added to [`Manifests::errors`].
pub fn add_file(
    manifests: &mut Manifests,
    file_name: &str,
    input: impl Read,
    namespace: &str,
) -> Result<()> {
    let mut add_document = |text: String, first_line: usize| {
        let location = format!("the document at line {first_line}");
        let build_error = |digest, error: anyhow::Error| DocumentError {
            digest,
            message: format!("{file_name}: {location}: {error:#}"),
        };
        let text_digest = compute_digest(text.trim_end(), 16);
        let mut has_kustomization = false;
        let result = document::for_each_object(text, first_line, |mut object| {
            has_kustomization |= is_kustomization(&object);
            if let Err(error) = manifests.add(&mut object, namespace) {
                manifests.errors.push(build_error(compute_json_digest(&object), error));
            }
            Ok(())
        });
        if let Err(error) = result {
            manifests.object_count += 1;
            manifests.errors.push(build_error(text_digest, error));
        }
        ensure!(
            !has_kustomization,
            "{location}: the document is a kustomization. Pass the output of kubectl kustomize"
        );
        Ok(())
    };
    let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(input);
    let mut text = String::new();
    let mut first_line = 1;
    for (line_number, line) in (1..).zip(BufReader::new(decoded).split(b'\n')) {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let Some(rest) = line.strip_prefix("---").map(str::trim) else {
            text.extend([&line, "\n"]);
            continue;
        };
        ensure!(
            rest.is_empty() || rest.starts_with('#'),
            "line {line_number} has content after ---. Move the content to the next line"
        );
        add_document(std::mem::take(&mut text), first_line)?;
        first_line = line_number + 1;
    }
    add_document(text, first_line)
}

fn list_manifest_files(directory: &Path, is_recursive: bool) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in
        fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?
    {
        let entry = entry?;
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            if is_recursive {
                files.extend(list_manifest_files(&path, true)?);
            }
        } else if path
            .extension()
            .is_some_and(|extension| MANIFEST_EXTENSIONS.iter().any(|known| extension == *known))
        {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

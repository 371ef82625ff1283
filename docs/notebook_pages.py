"""A hook of MkDocs, which makes a page of each notebook with the outputs that it holds."""

from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter


def on_files(files, config):
    for path in sorted(Path(config.config_file_path).with_name("notebooks").glob("*.ipynb")):
        page, resources = MarkdownExporter().from_filename(path, {"unique_key": path.stem})
        for name, content in {f"{path.stem}.md": page, **resources["outputs"]}.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))
    return files

"""Write the training masks of the brain-mask network. Requires `pip install deepbet`.

python packaging/label_brains.py CASES OUT

For each case with a T1-weighted scan, OUT/<case>_brain_mask.nii.gz is the union of deepbet's mask of that
scan and the tumour in the case's label file. These masks are model-labelled.
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from deepbet import BrainExtraction
from scipy import ndimage

from cfci_core.api import find_cases
from cfci_core.modality import Modality


def main(cases_directory: Path, output_directory: Path) -> None:
    """Write a mask to `output_directory` for each labelled case in `cases_directory` that has none yet."""
    extractor = BrainExtraction(no_gpu=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    for case_files in find_cases(cases_directory):
        path = output_directory / f"{case_files.name}_brain_mask.nii.gz"
        scan = case_files.selected_sources.get(Modality.T1) or case_files.selected_sources.get(Modality.T1CE)
        if scan is None or case_files.label_path is None or path.exists():
            continue
        mask = extractor.run(str(scan.paths[0]))[1]
        tumour = nib.Nifti1Image.from_filename(case_files.label_path).get_fdata() > 0
        brain = ndimage.binary_fill_holes((mask.get_fdata() > 0) | tumour)
        nib.save(nib.Nifti1Image(brain.astype(np.uint8), mask.affine), path)
        print(case_files.name, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))

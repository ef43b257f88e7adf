"""Training. This package needs neither Qt nor VTK, nor SimpleITK for cases on a common 1 mm grid."""

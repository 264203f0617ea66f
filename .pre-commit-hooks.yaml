- id: foundry-verify
  name: Verify the lineage of pushed commits
  description: Sees only the first ref of a push. `git foundry hooks install` sees them all.
  entry: git-foundry hooks run pre-push --from-pre-commit
  language: python
  stages: [pre-push]
  always_run: true
  pass_filenames: false
  minimum_pre_commit_version: "3.2.0"

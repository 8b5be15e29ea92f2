#!/usr/bin/env bash
# Usage: ci/history.sh fetch|publish
# Keeps amp-history/ between CI runs, on a branch of that name at the remote `origin`.
# Runs never share a file, so adding is copying, and a lost race is simply tried again.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

REF=refs/heads/amp-history
cd "$ROOT" || exit
mkdir -p amp-history
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export GIT_INDEX_FILE=$scratch/index # the checkout's own index stays as it is
git_dir=$(git rev-parse --absolute-git-dir)
in_history() { git -C amp-history --git-dir="$git_dir" --work-tree=. "$@"; }

# Loads the branch into the index, and sets `tip`: empty before the first run.
load_branch() {
    tip=$(git ls-remote origin "$REF" | cut -f1) || die "cannot reach the remote origin"
    if [[ -n $tip ]]; then
        git fetch -q --no-tags origin "$REF"
        git read-tree "$tip"
    fi
}

publish() {
    local attempt tree commit
    for attempt in 1 2 3 4 5; do
        load_branch
        in_history add --force --ignore-removal -- . ':(exclude)*.lock'
        tree=$(git write-tree)
        [[ -z $tip || $tree != "$(git rev-parse "$tip^{tree}")" ]] || return 0
        commit=$(git -c user.name=ampcheck -c user.email= commit-tree ${tip:+-p "$tip"} \
            -m "Add the runs of $(git rev-parse HEAD)" "$tree")
        git push -q origin "$commit:$REF" && return
        ((attempt == 5)) || sleep "$((attempt - 1)).$((RANDOM % 10))"
    done
    die "cannot push to $REF. The job needs the right to write to the repository."
}

case ${1:-} in
fetch) load_branch; in_history checkout-index --all --force ;;
publish) publish ;;
*) die "usage: ci/history.sh fetch|publish" ;;
esac
